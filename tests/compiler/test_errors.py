"""A mistake raises with the rule, the value and the user's line, which each case marks with `# here`."""

import gc
import inspect
import itertools
import linecache
import os
import subprocess
import sys
import traceback

import pytest
import torch

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import CompileError, KernelError, LaunchError, LayoutError
from flydsl.ir import builder
from flydsl.ir.source import is_internal

CASES = []
LOG, COUNT = [], 0


def mistake(error, pattern, on_host=False):
    def add(function):
        CASES.append(pytest.param(function, error, pattern, on_host, id=function.__name__))
        return function

    return add


def launcher(body, **options):
    kernel = flyc.kernel(body, **options)

    @flyc.jit
    def launch(t, n):
        kernel(t, n).launch(block=4)

    return launch


def check(function, error, pattern, call):
    with pytest.raises(error, match=f"(?s){pattern}") as caught:
        call(torch.zeros(8), 3)
    lines, first = inspect.getsourcelines(function)
    line = first + next(i for i, text in enumerate(lines) if text.rstrip().endswith("# here"))
    assert f"{__file__}:{line}" in str(caught.value)
    frames = traceback.extract_tb(caught.value.__traceback__)
    if error is not LaunchError:
        assert (frames[-1].filename, frames[-1].lineno) == (__file__, line)
    assert sum(is_internal(frame.filename) for frame in frames) <= 2  # the call itself


def registers(shape, dtype=fx.Float32):
    return fx.make_rmem_tensor(shape, dtype)


@flyc.kernel
def idle():
    pass


# Copy and gemm


@mistake(ValueError, r"equal sizes.*\(1,4\).*\(1,5\)")
def copy_shapes(t, n):
    fx.copy(fx.make_copy_atom(fx.UniversalCopy32b(), fx.Float32), registers((1, 4)), registers((1, 5)))  # here


@mistake(TypeError, "f16")
def copy_types(t, n):
    fx.copy(fx.make_copy_atom(fx.UniversalCopy32b(), fx.Float32), registers(1), registers(1, fx.Float16))  # here


@mistake(ValueError, r"disagree on M, N or K.*\(1,2,3\)")
def gemm_shapes(t, n):
    c = registers((1, 2, 2))
    fx.gemm(fx.make_mma_atom(fx.UniversalFMA(fx.Float32)), c, registers((1, 2, 3)), registers((1, 2, 4)), c)  # here


@mistake(TypeError, "takes Float32 for B.*f16")
def gemm_types(t, n):
    c = registers(1)
    fx.gemm(fx.make_mma_atom(fx.UniversalFMA(fx.Float32)), c, c, registers(1, fx.Float16), c)  # here


# Traced values in the wrong place


@mistake(RuntimeError, "run-time Boolean cannot be used as a Python bool")
def python_bool(t, n):
    t[0] = len([i for i in (1, 2) if i < n])  # here


@mistake(RuntimeError, "'size' is a run-time value because it depends on the path taken through the run-time if")
def no_longer_static(t, n):
    size = 1
    for i in fx.range_constexpr(2):
        if i < n:
            continue
        size += 1
    t[0] = [0, 1, 2, 3][size]  # here


@mistake(RuntimeError, "'i' .* the variable of the run-time loop.*range_constexpr")
def list_indexed_by_a_loop(t, n):
    for i in range(2):
        t[i] = [5, 6][i]  # here


@mistake(CompileError, "leaked from the run-time if at .*test_errors.py")
def leaked(t, n):
    unseen = Exception()
    if n > 0:
        unseen.args = (n + 1,)
    t[0] = unseen.args[0]  # here


@mistake(CompileError, "traced value of the jit function captured is used in the kernel inner", on_host=True)
def captured(t, n):
    @flyc.kernel
    def inner(t):
        t[0] = n  # here

    inner(t).launch()


# Control flow


@mistake(UnboundLocalError, "'y' has no value on some path through the run-time if on line")
def bound_in_one_arm(t, n):
    if n > 0:
        y = t
    t[0] = y is None  # here


@mistake(TypeError, "'y' must keep its type.*Float32 and Int32")
def arms_disagree(t, n):
    y = n
    if n > 0:
        y = t[0]
    y += 1  # here


@mistake(TypeError, r"'total' must keep its type.*Int32.* and Float32; start from a value such as 0\.0")
def loop_changes_a_type(t, n):
    total = 0
    for i in range(n):  # here
        total += t[i]


@mistake(TypeError, r"both Float32 and Float64; start from .* fx\.Float64\(0\), or .*\.to\(fx\.Float32\)")
def loop_widens_a_type(t, n):
    total = 0.0
    for i in range(n):  # here
        total += t[i].to(fx.Float64)


@mistake(TypeError, r"not subscriptable.*x\[i, None\] for a row")
def reads_an_element_as_a_row(t, n):
    t[0] = t[n][0]  # here


@mistake(TypeError, r"item assignment.*write x\[i, j\]")
def writes_an_element_as_a_row(t, n):
    t[n][0] = 1.0  # here


@mistake(TypeError, "'best' must keep its type.*None")
def carried_none(t, n):
    best = None
    for i in range(n):  # here
        best = t[i] if best is None else best + t[i]


@mistake(TypeError, "'found' must keep.*a list of 0 and a list of 1")
def list_grows(t, n):
    found = []
    for i in range(n):  # here
        found.append(i)


@mistake(TypeError, r"'d' must keep.*\['a', 'b'\].*\['a'\]")
def keys_change(t, n):
    d = {"a": 1}
    if n > 0:  # here
        d["b"] = 2


@mistake(TypeError, "both sides of a run-time choice.*Int32 and Float32")
def sides_disagree(t, n):
    t[0] = n if n > 0 else t[0]  # here


@mistake(TypeError, "registers cannot be chosen at run time")
def registers_swap(t, n):
    a, b = registers(1), registers(1)
    for _ in range(n):  # here
        a, b = b, a


@mistake(CompileError, "'LOG' is a global.*cannot change inside the run-time if")
def global_list(t, n):
    if n > 0:  # here
        LOG.append(1)


def count():
    global COUNT
    COUNT += 1


@mistake(CompileError, "'COUNT' is a global.*run-time loop")
def global_through_a_helper(t, n):
    for _ in range(n):  # here
        count()


@mistake(CompileError, "'made' is a global or a class's")
def class_attribute(t, n):
    class Counted:
        made = 0

    if n > 0:  # here
        Counted.made += 1


@mistake(CompileError, "a set from outside the run-time if.*cannot change")
def set_changes(t, n):
    seen = set()
    if n > 0:  # here
        seen.add(1)


@mistake(CompileError, "a generator from outside the run-time loop")
def generator_advances(t, n):
    numbers = (i for i in itertools.count())
    next(numbers)
    for i in range(n):  # here
        t[i] = next(numbers)


@mistake(CompileError, "a zip from outside the run-time choice")
def iterator_advances(t, n):
    pairs = zip([1, 2], [3, 4], strict=True)
    t[0] = next(pairs)[0] if n > 0 else 0  # here


@mistake(CompileError, "decides whether two variables hold the same list")
def chosen_list_is_changed(t, n):
    a, b = [1], [2]
    chosen = a if n > 0 else b
    chosen[0] = 5
    t[0] = a[0]  # here


@mistake(CompileError, "decides whether two variables hold the same list")
def lists_merge_in_a_loop(t, n):
    a, b = [1], [2]
    for i in range(n):  # here
        a[0] += 1
        t[i] = b[0]
        b = a


@mistake(RuntimeError, "run-time Boolean cannot be used as a Python bool.*`match`")
def matching_a_condition(t, n):
    match n > 1:  # here
        case True:
            t[0] = 1


@mistake(TypeError, "run-time Int32 cannot be a key of a dict")
def dictionary_look_up(t, n):
    t[0] = {3: 1.0}.get(n, 2.0)  # here


@mistake(TypeError, "fx.thread_idx cannot be compared with 0: compare its .x")
def index_without_an_axis(t, n):
    t[0] = fx.thread_idx == 0  # here


@mistake(TypeError, "Pointer.* cannot be compared with Pointer.*ptrtoint")
def pointers_compared(t, n):
    t[0] = fx.get_iter(t) + n != fx.get_iter(t) + 3  # here


@mistake(TypeError, "Tensor.* cannot be compared with Int32.*an element")
def tensor_compared(t, n):
    t[0] = n == t  # here


@mistake(TypeError, "Tensor<i1.* has no single truth value")
def predicate_as_a_condition(t, n):
    if registers(1, fx.Boolean):  # here
        t[0] = 1


@mistake(TypeError, "write None for `:`")
def colon_for_a_slice(t, n):
    t[:].fill(0)  # here


@mistake(OverflowError, "at most 128 bits, but this one has 201")
def huge_literal(t, n):
    t[0] = n + 2**200  # here


@mistake(ValueError, "moves 4 neighbours in memory.*4:2")
def gather_into_strided_values(t, n):
    atom, data = fx.make_copy_atom(fx.UniversalCopy128b(), fx.Float32), registers(fx.make_layout((4, 2), (2, 1)))
    fx.gather(atom, fx.get_iter(t), registers(2, fx.Int32), data)  # here


def test_an_error_in_joining_two_arms_cannot_be_ignored():
    def ignores(t, n):
        try:
            t[0] = t[1] * 2 if n > 1 else (t[1],)
        except TypeError:
            t[1] = 0

    with pytest.raises(CompileError, match=r"raised inside the run-time if at .*test_errors.* caught outside"):
        launcher(ignores)(torch.zeros(8), 3)


@mistake(CompileError, "exception was raised inside the run-time if.*caught outside")
def exception_leaves_a_region(t, n):
    if n > 1:  # here
        try:
            if n > 2:
                raise KeyError
        except KeyError:
            t[0] = 1


@mistake(RecursionError, "only a static condition can end a recursion")
def runaway_recursion(t, n):
    def down(k):
        return k and down(k - 1)  # here

    t[0] = down(n)


@mistake(TypeError, "range takes one to three integers.*Float32")
def float_bound(t, n):
    for _ in range(t[0]):  # here
        pass


@mistake(CompileError, "generator cannot yield inside the run-time loop")
def generator_with_a_run_time_loop(t, n):
    def indices():
        for i in range(n):  # here
            yield i + 1

    t[0] = len(list(indices()))


# Limits


@mistake(CompileError, "register tensors take at most 524288 bytes in all.*800000")
def too_many_registers(t, n):
    for _ in fx.range_constexpr(40):
        fx.make_rmem_tensor(100_000, fx.Float32)  # here


@mistake(CompileError, "at most 232448 bytes of shared memory.*400000")
def too_much_shared_memory(t, n):
    fx.make_smem_tensor(100_000, fx.Float32)  # here


@mistake(ValueError, "1 to 16384 lanes, got 1000000000")
def huge_vector(t, n):
    fx.Vector.filled(10**9, 0, fx.Float32)  # here


@mistake(LayoutError, "at most 64 levels")
def deep_layout(t, n):
    shape = 2
    for _ in fx.range_constexpr(100):
        shape = (shape,)
    fx.make_layout(shape, shape)  # here


@mistake(CompileError, r"unrolls at most 250000 times, got range\(0, 1000000000\)")
def huge_unrolling(t, n):
    for _ in fx.range_constexpr(10**9):  # here
        n += 1


@mistake(ValueError, "block has at most 1024 threads.*64, 64", on_host=True)
def bad_block(t, n):
    idle().launch(block=(64, 64))  # here


@mistake(ValueError, r"grid.y must be in 0..65535, got 70000", on_host=True)
def bad_grid(t, n):
    idle().launch(grid=(1, 70000))  # here


@flyc.kernel
def counted(count: fx.Int32):
    pass


@mistake(OverflowError, "'count' of counted: 4294967301 does not fit Int32", on_host=True)
def kernel_argument_that_would_wrap(t, n):
    counted(2**32 + 5).launch()  # here


@mistake(ValueError, r"'count' of counted: 2\.5 does not fit Int32", on_host=True)
def kernel_argument_that_would_be_truncated(t, n):
    counted(4.0).launch()
    counted(2.5).launch()  # here


@mistake(LaunchError, "3000", on_host=True)
def bad_block_at_run_time(t, n):
    idle().launch(block=n * 1000)  # here


@pytest.mark.parametrize(("function", "error", "pattern", "on_host"), CASES)
def test_mistake(function, error, pattern, on_host):
    check(function, error, pattern, flyc.jit(function) if on_host else launcher(function))


def test_an_atom_that_the_target_lacks(monkeypatch):
    def body(t, n):
        fx.nvvm.wgmma_fence()  # here

    monkeypatch.setenv("ARCH", "sm_80")
    check(body, CompileError, "sm_90a.*sm_80", launcher(body))


def test_a_value_from_an_earlier_trace():
    kept = []

    def body(t, n):
        kept.append(n)
        t[0] = kept[0]  # here

    launcher(body)(torch.zeros(8), 3)
    check(body, CompileError, "left over from an earlier trace", launcher(body))


def test_the_limit_on_operations_names_the_loops(monkeypatch):
    def body(t, n):
        for _ in fx.range_constexpr(3):
            while fx.const_expr(True):
                n += 1  # here

    monkeypatch.setattr(builder, "MAX_OPERATIONS", 500)
    line = body.__code__.co_firstlineno
    loops = rf":{line + 1} has unrolled 1 times.*:{line + 2} has unrolled \d\d\d times"
    check(body, CompileError, f"at most 500 traced operations.*{loops}", launcher(body))


def test_compiling_goes_on_after_exceptions_inside_regions():
    def failing(t, n):
        for i in range(n):
            while t[i] > n:
                if i + n > 1:
                    raise KeyError(i + n)

    def working(t, n):
        for i in range(n):
            t[i] = i

    for _ in range(20):
        with pytest.raises(KeyError):
            launcher(failing)(torch.zeros(8), 3)
    gc.collect()
    launcher(working)(t := torch.zeros(4), 3)
    assert t.tolist() == [0, 1, 2, 0]


FAILING_TRACES = """
import contextlib, gc
import flydsl.compiler as flyc

@flyc.jit
def fails(x, n):
    for i in range(n):
        if i > x:
            while x < 3:
                x = x * x + i
                if x > 2:
                    raise KeyError

for _ in range(4):
    with contextlib.suppress(KeyError):
        fails(1.0, 3)
    gc.collect()
"""


def test_failed_traces_leave_the_heap_intact(tmp_path):
    """Unfinished blocks use each other's values. With freed memory poisoned, freeing them one by one aborts."""
    (script := tmp_path / "failing.py").write_text(FAILING_TRACES)
    poisoned = {"MALLOC_PERTURB_": "165", "PYTHONPATH": os.path.dirname(flydsl.__path__[0])}
    subprocess.run([sys.executable, script], env=os.environ | poisoned, check=True)


def test_the_whole_traceback_on_request(monkeypatch):
    monkeypatch.setenv("FLYDSL_DEBUG_SHOW_STACKTRACE", "1")
    with pytest.raises(ValueError, match="lanes") as caught:
        launcher(huge_vector)(torch.zeros(8), 3)
    assert traceback.extract_tb(caught.value.__traceback__)[-1].filename.startswith(flydsl.__path__[0])


@pytest.mark.parametrize("name", ['a "b" \\ %s %n {0} {} $1 \t é核', "1st", "exp", "ret"])
def test_odd_names_stay_text(device, name):
    source, filename = "def 核(t, n):\n    t[n] = 1\n", f"/{name}/核.py"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    exec(compile(source, filename, "exec"), namespace := {})
    launch, t = launcher(namespace["核"], name=name), torch.zeros(4, device=device)
    launch(t, 2)
    assert t.tolist() == [0, 0, 1, 0]
    if device == "cpu":
        with pytest.raises(KernelError) as caught:
            launch(t, 1000)
        assert (caught.value.filename, caught.value.lineno) == (filename, 2)
        assert filename in str(caught.value)
