"""flyc.prepare: what it fixes, and when it declines to launch."""

import weakref

import pytest
import torch

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx

OFFSET = 1


@flyc.kernel
def scale_kernel(source, target, factor):
    target[fx.block_idx.x, fx.thread_idx.x] = source[fx.block_idx.x, fx.thread_idx.x] * factor + OFFSET


@flyc.jit
def scale(source, factor, target, width: fx.Constexpr[int] = 4):
    scale_kernel(source, target, factor).launch(grid=source.shape[0], block=width)


def matrices(device="cpu"):
    return torch.rand(3, 8, device=device)[:, ::2], torch.zeros(3, 4, device=device)


def test_it_repeats_the_call_on_other_memory(device):
    first, (source, target) = matrices(device), matrices(device)
    launch = flyc.prepare(scale, first[0], 2.0, first[1])
    assert launch(source.data_ptr(), target.data_ptr())
    assert torch.equal(target, 2 * source + 1)
    assert not first[1].any()
    kept = weakref.ref(first[1])
    del first
    assert kept() is None


def test_it_declines_bad_addresses_and_stale_code(monkeypatch):
    source, target = matrices()
    launch, addresses = flyc.prepare(scale, source, 2.0, target), (source.data_ptr(), target.data_ptr())
    assert not launch(0, addresses[1])
    assert not launch(addresses[0] + 1, addresses[1])
    with flyc.compile_only():
        assert not launch(*addresses)
        assert flyc.prepare(scale, source, 2.0, target) is None
    with monkeypatch.context() as patch:
        patch.setenv("ARCH", "sm_80")
        assert not launch(*addresses)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "OFFSET", 2)
        assert not launch(*addresses)
    assert not target.any()
    assert launch(*addresses)


def test_the_cpu_still_checks_each_access():
    source, target = matrices()
    with pytest.raises(flydsl.KernelError):
        flyc.prepare(scale, source, 2.0, target[:2])(source.data_ptr(), target.data_ptr())


def test_what_it_refuses():
    source, target = matrices()
    with pytest.raises(TypeError, match=r"takes a @flyc\.jit function"):
        flyc.prepare(scale_kernel, source, target, 2.0)
    with pytest.raises(TypeError, match="'pair' is none of them"):
        flyc.prepare(flyc.jit(lambda pair: None), (source, target))
