"""Philox against Python's integers and the published known answers."""

import numpy as np
import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx


def philox(seed, offset, rounds=10):
    word = 2**32
    key, counter = [seed % word, seed // word % word], [offset % word, offset // word % word, 0, 0]
    for _ in range(rounds):
        a, b = divmod(0xD2511F53 * counter[0], word), divmod(0xCD9E8D57 * counter[2], word)
        counter = [b[0] ^ counter[1] ^ key[0], b[1], a[0] ^ counter[3] ^ key[1], a[1]]
        key = [(key[0] + 0x9E3779B9) % word, (key[1] + 0xBB67AE85) % word]
    return counter


def test_static_inputs_fold():
    assert [int(word) for word in fx.random.randint4x(0, 0)] == philox(0, 0)
    assert philox(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    for seed, offset, rounds in ((2**64 - 1, 2**63 + 5, 10), (-3, 2**32, 7), (1, 2**31, 1)):
        assert [int(word) for word in fx.random.randint4x(seed, offset, rounds)] == philox(seed, offset, rounds)
    assert repr(fx.random.universal.randint(5, fx.Int32(-1))) == f"Uint32({philox(5, 2**32 - 1)[0]})"


@pytest.mark.parametrize(("dtype", "first"), [(fx.Int32, -100), (fx.Int64, 2**40 - 100)])
def test_run_time_values(device, dtype, first):
    @flyc.kernel
    def draw(words, uniform, normal, seed):
        i = fx.thread_idx.x
        offset = dtype(first) + i
        pair = fx.random.randint(seed, fx.Vector.from_elements([offset + 1, offset]))
        words[i, None] = fx.Vector.from_elements([*fx.random.randint4x(seed, offset), pair[1]])
        uniform[i, None] = fx.Vector.from_elements([*fx.random.rand4x(seed, offset), fx.random.rand(seed, offset)])
        normal[i, None] = fx.Vector.from_elements([*fx.random.randn4x(seed, offset), fx.random.randn(seed, offset)])

    @flyc.jit
    def host(words, uniform, normal, seed: fx.Int64):
        draw(words, uniform, normal, seed).launch(block=256)

    seed = 0x123456789ABCDEF
    outputs = [torch.full((256, 5), -9, dtype=t, device=device) for t in (torch.int64, torch.float32, torch.float32)]
    host(*map(flyc.from_dlpack, outputs), seed)
    words, uniform, normal = (each.cpu().numpy() for each in outputs)
    columns = [0, 1, 2, 3, 0]
    expected = np.array([philox(seed, (first + i) % 2**dtype.width) for i in range(256)], np.uint32)
    np.testing.assert_array_equal(words, expected[:, columns])
    signed = expected.view(np.int32)
    u = np.where(signed >= 0, signed, ~signed).astype(np.float32) * np.float32(4.6566127342e-10)
    np.testing.assert_array_equal(uniform, u[:, columns])
    u = u.astype(np.float64)
    polar = np.sqrt(-2 * np.log(np.maximum(u[:, ::2], 1e-7))) * np.exp(2j * np.pi * u[:, 1::2])
    np.testing.assert_allclose(normal, np.ascontiguousarray(polar).view(np.float64)[:, columns], rtol=0, atol=4e-6)


def test_mistakes():
    with pytest.raises(TypeError, match=r"the seed is an integer .* got 1\.5"):
        fx.random.randint(1.5, 0)
    with pytest.raises(ValueError, match="n_rounds is a positive Python int, got 0"):
        fx.random.randint(1, 0, 0)
