"""Which config a call gets, and the decorator's options."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.autotune import Autotuner, Config, autotune, devices
from tests.autotune.tuning_support import Tuned, affine

pytestmark = pytest.mark.filterwarnings("error")
ROOT = Path(__file__).parents[2]
A, B = {"block": 32}, {"block": 64}


def pair(n=100, dtype=torch.float32):
    return torch.ones(n, dtype=dtype), torch.zeros(n, dtype=dtype)


def test_the_import_paths_load_no_compiler():
    script = """
import sys, flydsl.autotune, flydsl.expr
from flydsl.autotune import Config, autotune, do_bench
assert flydsl.autotune is autotune and flydsl.Config is Config
assert not {"flydsl.compiler", "llvmlite", "jaxlib", "torch"} & set(sys.modules)
autotune([Config()])
assert flydsl.autotune is autotune
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_config():
    config = Config(tile=(2, 3), num_warps=4, maxnreg=64, waves_per_eu=2, pre_hook=print)
    assert config.all_kwargs() == {"tile": (2, 3), "num_warps": 4}
    assert config.compiler_opts() == {"waves_per_eu": 2, "maxnreg": 64}
    assert vars(Config.from_dict(config.to_dict())) == vars(config) | {"pre_hook": None}
    assert Config(a=1).to_dict() == {"a": 1} and repr(Config(a=1)) == "Config(a=1)"


def test_what_the_key_covers(monkeypatch):
    function = flyc.jit(affine.__wrapped__)
    tuned = Tuned(A, function=function, key=["x", "bias"])

    def searches(*args, **kwargs):
        before = len(tuned.timed)
        return len(tuned(*args, **kwargs).timed) > before

    x, out = pair()
    assert searches(x, out) and not searches(*pair())
    assert not searches(out=out, x=x.numpy(), bias=0) and not searches(x, out[:50])
    assert searches(*pair(99)) and searches(*pair(dtype=torch.int32))
    assert searches(x, out, bias=1) and searches(x, out, bias=1.0)
    assert searches(x, torch.zeros(200)[::2]) and not searches(x, torch.zeros(300)[::3])
    assert searches(torch.ones(1).expand(100), out)
    function.compile_hints["fastmath"] = "contract"
    assert searches(x, out)
    monkeypatch.setenv("ARCH", "sm_80")
    assert searches(x, out) and not searches(x, out)


def test_a_warm_call_follows_the_key_and_a_new_winner(monkeypatch):
    times = iter([1, 2] + [2, 1] * 4)
    configs = [Config(**A, bias=0), Config(**A, bias=1, maxnreg=64)]
    tuned = autotune(configs, key=["x", "floor"], outputs=[], do_bench=lambda fn, warmup, rep: next(times))(affine)

    def winner(n=64, dtype=torch.float32, floor=False):
        x, out = pair(n, dtype)
        tuned(x, out, floor=floor)
        return out[0] - 2

    assert winner() == 0
    with monkeypatch.context() as warm:
        warm.setattr(type(tuned), "_call", None)
        assert winner() == 0
    assert [winner(32), winner(dtype=torch.int32), winner(floor=True), winner()] == [1, 1, 1, 0]
    with monkeypatch.context() as forced:
        forced.setenv("FLYDSL_AUTOTUNE", "1")
        assert winner() == 1
    assert winner() == winner() == 1


def test_a_default_spares_the_search_until_it_is_forced(monkeypatch):
    def default(x, out):
        return Config(block=32, bias=0 if len(x) == 100 else 1)

    tuned, (x, out) = Tuned(B, A, default=default), pair()
    assert not tuned(x, out).timed and (out == 2).all()
    assert not tuned(x[:9], out[:9]).timed and out[0] == 3  # asked at each call
    monkeypatch.setenv("FLYDSL_AUTOTUNE", "1")
    assert tuned(x, out)(x, out).timed == [0, 1, 0, 1]
    monkeypatch.delenv("FLYDSL_AUTOTUNE")
    later = Tuned(A, B, default=default)(x, out)
    assert later.last == 1 and not later.timed  # the saved winner outranks the default


def test_configs_from_the_arguments_pruning_and_hooks():
    events = []
    tuned = autotune(
        lambda x, out: [Config(block=len(x) // 2), Config(block=32, pre_hook=lambda named: events.append("config"))],
        prune_configs_by=lambda configs, named: [c for c in configs if c.kwargs["block"] < len(named["x"]) / 2],
        pre_hook=lambda named: events.append(named["block"]),
        post_hook=lambda named: events.append("post"),
        warmup=2,
        rep=3,
    )(affine)
    tuned(*pair())
    assert events[-16:] == ["config", 32, "post"] * 5 + ["config"] and 50 not in events


def test_the_callers_argument_wins_and_joins_the_key():
    tuned, (x, out) = Tuned(A | {"bias": 0}, B | {"bias": 0}), pair()
    assert tuned(x, out, bias=5).timed == [0, 1] and (out == 7).all()
    assert tuned(x, out).timed == [0, 1] * 2 and (out == 2).all()
    assert tuned(x, out, 64).timed == [0, 1] * 3


def test_hints_reach_the_code_and_leave_the_function_alone(dumped):
    Tuned(A | {"maxnreg": 40})(*pair())
    assert ".maxnreg 40" in dumped("affine_kernel") and not affine.compile_hints


def test_methods_num_warps_and_types():
    class Doubler:
        @autotune([Config(num_warps=1, kind=fx.Float32, tile=(1, 2))], rep=1)
        @flyc.jit
        def run(self, *tensors, num_warps: fx.Constexpr, **static: fx.Constexpr):
            affine(*tensors, 32 * num_warps, bias=static["tile"][1] + static["kind"].width)

    x, out = pair()
    Doubler().run(x, out)
    assert (out == 36).all()


def test_threads_share_one_search():
    tuned, pairs = Tuned(A, B), [pair() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda each: tuned(*each), pairs))
    assert tuned.timed == [0, 1] and all((out == 2).all() for _, out in pairs)


def test_nothing_is_tuned_during_a_capture(monkeypatch, results):
    tuned, (x, out) = Tuned({"block": 2048}, B, A), pair()
    monkeypatch.setenv("FLYDSL_AUTOTUNE", "1")
    with monkeypatch.context() as capture:
        capture.setattr(devices._Host, "is_capturing", lambda self: True)
        with pytest.warns(UserWarning, match=r"graph holds Config\(block=64\), untimed and unchecked"):
            tuned(x, out, accumulate=True)
    assert not tuned.timed and (out == 2).all() and not results.exists()
    assert tuned(x, out).timed == [1, 2]
    monkeypatch.setattr(devices._Host, "is_capturing", lambda self: True)
    assert tuned(x, out).timed == [1, 2]


def test_compile_only_compiles_every_config_and_runs_none(monkeypatch, results):
    tuned, (x, out) = Tuned({"block": 96}, {"block": 2048}, {"block": 160}, reset_to_zero=["out"]), pair()
    with flyc.compile_only():
        tuned(x, out.fill_(5))
    assert not tuned.timed and (out == 5).all() and not results.exists()
    monkeypatch.setenv("FLYDSL_RUNTIME_RUN_ONLY", "1")
    assert tuned(x, out).timed == [0, 2]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"configs": []}, ValueError, "at least one Config"),
        ({"configs": [A]}, TypeError, "a list of Config"),
        ({"configs": affine}, TypeError, "autotune needs its configs"),
        ({"configs": lambda x, out: None}, TypeError, "the result of configs"),
        ({"configs": [Config(blok=1)]}, TypeError, "sets 'blok', which is no parameter of affine"),
        ({"configs": [Config()]}, TypeError, "missing a required argument: 'block'"),
        ({"key": "x"}, TypeError, "key is a list"),
        ({"key": ["y"]}, ValueError, "key names 'y', which is no parameter of affine"),
        ({"restore_value": ["bias"]}, TypeError, "restore_value names tensors, but 'bias'"),
        ({"prune_configs_by": {"top_k": 1}}, TypeError, "prune_configs_by is a function"),
        ({"prune_configs_by": lambda configs, named: []}, ValueError, "result of prune_configs_by"),
        ({"default": lambda x, out: A}, TypeError, "default must return a Config"),
        ({"warmup": -1}, ValueError, "warmup counts runs"),
        ({"artifact_name": "a/b"}, ValueError, "1 to 64 letters"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        autotune(**{"configs": [Config(**A)]} | options)(affine)(*pair())


def test_one_decorator_with_a_generator_serves_two_functions():
    decorate = autotune(Config(**each) for each in [A])
    for tuned in (decorate(affine), decorate(affine)):
        x, out = pair()
        tuned(x, out)
        assert (out == 2 * x).all()


def test_misplaced_uses():
    with pytest.raises(TypeError, match=r"goes above @flyc\.jit"):
        autotune([Config()])(affine.__wrapped__)
    tuned = autotune([Config(**A)])(affine)
    assert isinstance(tuned, Autotuner)

    @flyc.jit
    def outer(x, out):
        tuned(x, out)

    with pytest.raises(RuntimeError, match=r"inside a trace: call affine\.fn"):
        outer(*pair())
