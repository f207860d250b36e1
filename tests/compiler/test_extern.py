"""Extern functions, with bitcode that is assembled here."""

import ctypes
import math

import llvmlite.binding as llvm
import pytest
import torch

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.compiler.extern_link import link_extern
from flydsl.expr.extern import ExternFunction, ffi

LIBRARY = """
target triple = "nvptx64-nvidia-cuda"
@bias = global i32 0

define internal i64 @kernel(i64 %x) noinline {
  %square = mul i64 %x, %x
  ret i64 %square
}
define i64 @square_plus(i64 %x, i32 %y) "target-cpu"="sm_80" "target-features"="+ptx70" {
  %square = call i64 @kernel(i64 %x)
  %wide = zext i32 %y to i64
  %sum = add i64 %square, %wide
  ret i64 %sum
}
define linkonce_odr fastcc double @"größe.scale"(float %x, double %y) noinline {
  %wide = fpext float %x to double
  %product = fmul double %wide, %y
  ret double %product
}
define void @put(ptr %address, double %x) {
  store double %x, ptr %address
  ret void
}
define i32 @get_bias() {
  %bias = load i32, ptr @bias
  ret i32 %bias
}
declare i32 @nowhere()
define i32 @incomplete() {
  %x = call i32 @nowhere()
  ret i32 %x
}
define i32 @for_amd() {
  %x = call i32 @llvm.amdgcn.workitem.id.x()
  ret i32 %x
}
"""


@pytest.fixture
def library(tmp_path):
    path = tmp_path / "library.bc"
    path.write_bytes(llvm.parse_assembly(LIBRARY).as_bitcode())
    return path


def caller(function, *args):
    """A jit function that stores the result of one call."""

    @flyc.kernel
    def kernel(out):
        out[0] = function(*args)

    @flyc.jit
    def host(out):
        kernel(out).launch()

    return host


def test_calls(device, library):
    square_plus, scale, put = (
        link_extern(extern, bitcode_path=library)
        for extern in (
            ffi("square_plus", ["int64", "uint32"], "int64", is_pure=True),
            ExternFunction("größe.scale", ["float32", "float64"], "float64"),
            ffi("put", ["uint64", "float64"], "void"),
        )
    )

    @flyc.kernel
    def kernel(out):
        i = fx.thread_idx.x
        out[i] = square_plus(i - 100_000, fx.Int64(i) + 2**32)  # one is extended, the other truncated
        if i % 2:
            assert put(fx.ptrtoint(fx.get_iter(out) + i), scale(i, 0.1)) is None

    @flyc.jit
    def host(out):
        kernel(out).launch(block=40)

    out = torch.full((40,), torch.nan, dtype=torch.float64, device=device)
    host(out)
    assert out.tolist() == [i * 0.1 if i % 2 else (i - 100_000) ** 2 + i for i in range(40)]


def test_other_bitcode_at_the_same_path_is_other_code(tmp_path):
    path, out = tmp_path / "answer.bc", torch.zeros(1)
    for answer in (41, 42):
        path.write_bytes(llvm.parse_assembly(f"define i32 @answer() {{ ret i32 {answer} }}").as_bitcode())
        caller(link_extern(ffi("answer", [], "int32"), bitcode_path=path))(out)
        assert out.item() == answer


def test_a_module_is_initialised_once_before_it_runs(device, library):
    handles = []

    def set_bias(handle):
        handles.append(handle)
        if device == "cpu":
            with pytest.raises(KeyError, match="absent"):
                handle["absent"]
            ctypes.c_int32.from_address(handle["bias"]).value = 0x07070707
        else:
            from cuda.bindings import driver

            status, address, size = driver.cuModuleGetGlobal(driver.CUmodule(handle), b"bias")
            assert (status, size) == (0, 4) and driver.cuMemsetD8(address, 7, 4) == (0,)

    host = caller(link_extern(ffi("get_bias", [], "int32"), bitcode_path=library, module_init_fn=set_bias))
    for _ in range(2):
        out = torch.zeros(1, dtype=torch.int32, device=device)
        host(out)
        assert out.item() == 0x07070707
    assert len(handles) == 1
    caller(link_extern(ffi("get_bias", [], "int32"), bitcode_path=library))(out)  # the same code, in another module
    assert out.item() == 0


@pytest.mark.gpu
def test_libdevice_needs_no_linking():
    out = torch.zeros(1, dtype=torch.float64, device="cuda")
    caller(ffi("__nv_hypot", ["float64", "float64"], "float64"), 1, 2)(out)
    assert out.item() == pytest.approx(math.sqrt(5), rel=1e-15)


@pytest.mark.parametrize(
    ("symbol", "result", "message"),
    [
        ("missing", "int32", "the extern function missing is not defined in library.bc"),
        ("get_bias", "float32", r"get_bias is declared as float \(\), but its code has `define i32 @get_bias\(\)`"),
        ("incomplete", "int32", "library.bc uses nowhere, which nothing defines"),
        ("for_amd", "int32", "(?s)library.bc cannot be compiled for .*llvm.amdgcn.workitem.id.x"),
    ],
)
def test_code_that_does_not_fit(device, library, symbol, result, message):
    with pytest.raises(flydsl.CompileError, match=message) as caught:
        caller(link_extern(ffi(symbol, [], result), bitcode_path=library))(torch.zeros(1, device=device))
    assert str(caught.value).startswith(__file__)


def test_bad_files(library):
    extern = ffi("get_bias", [], "int32")
    with pytest.raises(flydsl.CompileError, match="get_bias is not defined in any bitcode: give it with link_extern"):
        caller(extern)(torch.zeros(1))
    library.write_bytes(library.read_bytes()[:1000])
    with pytest.raises(flydsl.CompileError, match=r"library\.bc is not bitcode that LLVM \d+ can read"):
        caller(link_extern(extern, bitcode_path=library))(torch.zeros(1))
    library.write_text(LIBRARY, encoding="utf-8")
    with pytest.raises(ValueError, match=r"library\.bc is not LLVM bitcode"):
        link_extern(extern, bitcode_path=library)
    with pytest.raises(FileNotFoundError):
        link_extern(extern, bitcode_path=library.with_name("absent.bc"))


def test_bad_calls():
    with pytest.raises(ValueError, match="or return void; got 'void'"):
        ffi("f", ["void"], "int32")
    for args, message in (((), "takes 1 arguments, got 0"), ((1.5,), r"takes a scalar for its int32 .* got 1\.5")):
        with pytest.raises(TypeError, match=message):
            caller(ffi("f", ["int32"], "int32"), *args)(torch.zeros(1))
