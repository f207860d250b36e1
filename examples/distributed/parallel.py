"""Tensor parallelism and a split cache on torch.distributed, each against the result of one process.

python examples/distributed/parallel.py                          # two ranks on the CPU, over gloo
torchrun --nproc-per-node=gpu examples/distributed/parallel.py   # a rank for each GPU, over NCCL
"""

import os
import tempfile

import torch
import torch.distributed as dist

from prebuilt_kernels import MXLinear, MXTensor, decode_attention, merge_attention_states, quantize_mx


def my_share(x, axis):
    return x.chunk(dist.get_world_size(), axis)[dist.get_rank()]


def from_all_ranks(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return parts


def shard(weight, axis):
    """Along K, each rank must get whole blocks of 32."""
    return MXTensor(my_share(weight.data, axis), my_share(weight.scales, axis), weight.dtype)


def column_parallel(x, weight, bias):
    """Each rank computes some of the outputs."""
    layer = MXLinear.from_mx(shard(weight, 0), my_share(bias, 0))
    return torch.cat(from_all_ranks(layer(x)), -1)


def row_parallel(x, weight, bias):
    """Each rank takes some of the inputs. Their sums stay in f32 until they have been added, with the bias once."""
    layer = MXLinear.from_mx(shard(weight, 1), bias if dist.get_rank() == 0 else None)
    y = layer(my_share(x, -1).float())
    dist.all_reduce(y)
    return y.to(x.dtype)


def split_attention(q, k, v, lengths):
    """Each rank holds a stretch of every request's cache, which a short request may not reach."""
    k, v = my_share(k, 1), my_share(v, 1)
    mine = (lengths - dist.get_rank() * k.shape[1]).clamp(0, k.shape[1])
    out, lse = decode_attention(q, k, v, mine, return_lse=True)
    return merge_attention_states(torch.stack(from_all_ranks(out)), torch.stack(from_all_ranks(lse)))[0]


def compare(device):
    ranks = dist.get_world_size()
    torch.manual_seed(0)  # so that every rank makes the same inputs

    def normal(*shape):
        return torch.randn(shape).to(device, torch.bfloat16)

    x, weight, bias = normal(5, 128 * ranks), quantize_mx(normal(64 * ranks, 128 * ranks), "fp4"), normal(64 * ranks)
    lengths = torch.tensor([40 * ranks, 7, 30 * ranks], dtype=torch.int32, device=device)
    cache = normal(3, 8, 64), normal(3, 40 * ranks, 2, 64), normal(3, 40 * ranks, 2, 64), lengths
    whole = MXLinear.from_mx(weight, bias)(x)
    for name, got, expected, bound in [
        ("column-parallel MXLinear", column_parallel(x, weight, bias), whole, 1e-3),
        ("row-parallel MXLinear", row_parallel(x, weight, bias), whole, 1e-3),
        ("attention over a split cache", split_attention(*cache), decode_attention(*cache), 8e-3),  # rounded in parts
    ]:
        error = ((got.float() - expected).norm(dim=-1) / expected.float().norm(dim=-1)).max().item()
        if dist.get_rank() == 0:
            print(f"{name}, {ranks} ranks over {dist.get_backend()}: the worst row differs by {error:.1e}")
        assert error < bound
    dist.destroy_process_group()


def local_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    compare("cpu")


if __name__ == "__main__":
    if not dist.is_torchelastic_launched():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(local_rank, (folder,), nprocs=2)
    elif torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        compare("cuda")
    else:
        dist.init_process_group("gloo")
        compare("cpu")
