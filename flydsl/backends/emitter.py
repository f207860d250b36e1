"""MLIR to LLVM IR: one table of operations, the same for every target."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence

from ..ir.llvm import Val, Variable, bits_of, element_of, lanes_of, mangle, with_element
from ..ir.reader import Block, Op, type_of
from ..isa.instruction import REGISTRY, Results
from .constants import constant_text
from .lowering import Lowering, entry_symbol, llvm_type

Rule = Callable[..., Results]  # (emitter, op, *operands)
_RULES: dict[str, Rule] = {}


def emit_function(function: Op, code: Lowering, arguments: Sequence[Val]) -> None:
    """Write the body of a ``func.func`` into ``code``."""
    _Emitter(code).block(function.regions[0], arguments, roots=True)


def parameter_types(function: Op) -> list[str]:
    """The MLIR types of a function's parameters."""
    body = function.regions[0]
    return [type_of(argument) for argument in body.arguments] if body else []


class _Emitter:
    def __init__(self, code: Lowering) -> None:
        self.code = code
        self.values: dict[Hashable, Val] = {}
        self.roots: dict[str, Val] = {}  # for a pointer, the parameter that it was derived from

    def block(self, block: Block | None, arguments: Sequence[Val] = (), roots: bool = False) -> list[Val]:
        """Emit a block, and return the operands of its terminator."""
        if block is None:
            return []
        self.values.update(zip(block.arguments, arguments, strict=True))
        if roots:
            self.roots = {argument.ref: argument for argument in arguments}
        for op in block:
            operands = [self.values[operand] for operand in op.operands]
            if op.name in ("scf.yield", "scf.condition", "func.return"):
                return operands
            self.code.op, self.code.root = op, self.roots.get(operands[0].ref) if operands else None
            results = _RULES.get(op.name, _target_specific)(self, op, *operands)
            self.values.update(zip(op.results, [results] if isinstance(results, Val) else results or (), strict=True))
        return []

    def variables(self, values: Sequence[Hashable]) -> list[Variable]:
        return [self.code.variable(llvm_type(type_of(value))) for value in values]


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return add


def _table(dialect: str, text: str) -> dict[str, str]:
    """Entries are ``mlir:llvm``, or one name where the two agree."""
    return {f"{dialect}.{entry.split(':')[0]}": entry.split(":")[-1] for entry in text.split()}


def _result_type(op: Op) -> str:
    return llvm_type(type_of(op.results[0]))


def _flags(op: Op) -> str:
    flags = op.text("fastmath").removeprefix("#arith.fastmath<").removesuffix(">")
    return "" if flags == "none" else flags.replace(",", " ")


def _target_specific(e: _Emitter, op: Op, *operands: Val) -> Results:
    if op.name not in REGISTRY:
        return e.code.other(operands)
    kind = REGISTRY[op.name]
    return e.code.instruction(kind(**{field.name: op.get(field.name) for field in dataclasses.fields(kind)}), operands)


# Arithmetic

_INTEGER = _table("arith", "addi:add subi:sub muli:mul andi:and ori:or xori:xor shli:shl shrsi:ashr shrui:lshr")
_DIVISION = _table("arith", "divsi:sdiv divui:udiv remsi:srem remui:urem")
_REAL = _table("arith", "addf:fadd subf:fsub mulf:fmul divf:fdiv")
_CASTS = _table("arith", "extsi:sext extui:zext trunci:trunc extf:fpext truncf:fptrunc sitofp uitofp bitcast")
_CASTS |= _table("llvm", "ptrtoint inttoptr addrspacecast")
_INTRINSICS = _table("arith", "maxsi:smax minsi:smin maxui:umax minui:umin maximumf:maximum minimumf:minimum")
_INTRINSICS |= _table("arith", "maxnumf:maxnum minnumf:minnum") | _table("fly", "maxnumf:maxnum minnumf:minnum")
_INTRINSICS |= _table("math", "absf:fabs ceil floor trunc roundeven sqrt copysign ctpop")
_COUNTS = _table("math", "absi:abs ctlz cttz")
_LIBRARY = _table("math", "exp exp2 expm1 log log2 log10 log1p rsqrt cbrt round sin cos tan asin acos atan atan2")
_LIBRARY |= _table("math", "sinh cosh tanh asinh acosh atanh erf powf") | {"arith.remf": "fmod", "fly.erfc": "erfc"}
_CMPI = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_CMPF = (
    "false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord", "ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true",
)  # fmt: skip


@_rule("arith.constant", "llvm.mlir.constant")
def _constant(e: _Emitter, op: Op) -> Val:
    type = _result_type(op)
    return Val(e.code, type, constant_text(op.text("value"), type))


@_rule("ub.poison", "llvm.mlir.poison", "llvm.mlir.undef", "llvm.mlir.zero")
def _anything(e: _Emitter, op: Op) -> Val:
    return Val(e.code, _result_type(op), "zeroinitializer")


@_rule(*_INTEGER)
def _integer(e: _Emitter, op: Op, a: Val, b: Val) -> Val:
    return e.code.emit(a.type, f"{_INTEGER[op.name]} {a}, {b.ref}")


@_rule(*_DIVISION)
def _division(e: _Emitter, op: Op, a: Val, b: Val) -> Val:
    name = _DIVISION[op.name]
    if not b.ref.isdigit() or b.ref == "0":
        e.code.check(e.code.all_lanes(b.ne(0)), "integer division by zero")
        if name[0] == "s":  # the least integer over -1 traps on the host; over 1 it gives the same wrapped answer
            b = (a.eq(-(1 << bits_of(a.type) // (lanes_of(a.type) or 1) - 1)) & b.eq(-1)).select(0 - b, b)
    if element_of(a.type) == "i128":
        return e.code.lanewise(lambda x, y: _long_division(e.code, name, x, y), a, b)
    return e.code.emit(a.type, f"{name} {a}, {b.ref}")


def _long_division(code: Lowering, name: str, a: Val, b: Val) -> Val:
    """A bit at a time: LLVM would call a routine that not every process has."""
    top, bottom = ((x < 0).select(0 - x, x) if name[0] == "s" else x for x in (a, b))
    quotient, rest = code.variable("i128", top), code.variable("i128", 0)
    with code.loop(128):
        partial = rest.get() << 1 | quotient.get() >> 127
        fits = code.emit("i1", f"icmp uge {partial}, {bottom.ref}")
        rest.set(fits.select(partial - bottom, partial))
        quotient.set(quotient.get() << 1 | fits.to("i128"))
    result, sign = (quotient.get(), a ^ b) if name.endswith("div") else (rest.get(), a)
    return (sign < 0).select(0 - result, result) if name[0] == "s" else result


@_rule("arith.mulsi_extended", "arith.mului_extended")
def _wide_product(e: _Emitter, op: Op, a: Val, b: Val) -> list[Val]:
    bits, signed = bits_of(a.type) // (lanes_of(a.type) or 1), "mulsi" in op.name
    product = a.to(f"i{2 * bits}", signed) * b.to(f"i{2 * bits}", signed)
    return [product.to(f"i{bits}"), (product >> bits).to(f"i{bits}")]


@_rule(*_REAL)
def _real(e: _Emitter, op: Op, a: Val, b: Val) -> Val:
    return e.code.emit(a.type, f"{_REAL[op.name]} {_flags(op)} {a}, {b.ref}")


@_rule("arith.negf")
def _negate(e: _Emitter, op: Op, a: Val) -> Val:
    return e.code.emit(a.type, f"fneg {_flags(op)} {a}")


@_rule("arith.cmpi", "arith.cmpf")
def _compare(e: _Emitter, op: Op, a: Val, b: Val) -> Val:
    predicate = op.get("predicate")
    how = f"icmp {_CMPI[predicate]}" if op.name == "arith.cmpi" else f"fcmp {_flags(op)} {_CMPF[predicate]}"
    return e.code.emit(with_element(a.type, "i1"), f"{how} {a}, {b.ref}")


@_rule("arith.select")
def _select(e: _Emitter, op: Op, condition: Val, a: Val, b: Val) -> Val:
    return condition.select(a, b)


@_rule(*_CASTS)
def _cast(e: _Emitter, op: Op, a: Val) -> Val:
    return a.cast(_CASTS[op.name], _result_type(op))


@_rule("arith.index_cast", "arith.index_castui")
def _index_cast(e: _Emitter, op: Op, a: Val) -> Val:
    return a.to(_result_type(op), signed=op.name == "arith.index_cast")


@_rule("arith.fptosi", "arith.fptoui")
def _to_integer(e: _Emitter, op: Op, a: Val) -> Val:
    """Saturating, since LLVM's plain casts are undefined out of range."""
    name = f"llvm.{op.name.removeprefix('arith.')}.sat.{mangle(_result_type(op))}.{mangle(a.type)}"
    return e.code.call(_result_type(op), name, a)


@_rule(*_INTRINSICS)
def _intrinsic(e: _Emitter, op: Op, *operands: Val) -> Val:
    return e.code.intrinsic(_INTRINSICS[op.name], *operands, flags=_flags(op))


@_rule("math.fma")
def _fma(e: _Emitter, op: Op, *operands: Val) -> Val:
    element = element_of(operands[0].type)
    if bits_of(element) > 16 or element in e.code.narrow_fmas:
        return e.code.intrinsic("fma", *operands, flags=_flags(op))
    # In f64 the product is exact, and so is the sum's error. With them, round to odd in f32.
    a, b, c = (operand.to("float").to("double") for operand in operands)
    total = a * b + c
    part, near = total - c, total.to("float")
    error = (total - near.to("double")) + ((a * b - part) + (c - (total - part)))
    odd = near.bitcast(with_element(a.type, "i32")) - (error * total < 0.0).to("i32") | 1
    return ((error < 0.0) | (error > 0.0)).select(odd.bitcast(near.type), near).to(element)


@_rule(*_COUNTS)
def _count(e: _Emitter, op: Op, a: Val) -> Val:
    return e.code.intrinsic(_COUNTS[op.name], a, e.code.const("i1", 0))


@_rule(*_LIBRARY)
def _library(e: _Emitter, op: Op, *operands: Val) -> Val:
    return e.code.lanewise(lambda *lane: e.code.math(_LIBRARY[op.name], lane, _flags(op)), *operands)


# Vectors


@_rule("llvm.bitcast")
def _bitcast(e: _Emitter, op: Op, a: Val) -> Val:
    """Lanes of under a byte are packed with shifts, since LLVM's passes disagree on how they lie in memory."""
    type, total = _result_type(op), bits_of(a.type)
    source, target = bits_of(element_of(a.type)), bits_of(element_of(type))
    if min(source, target) >= 8 or source == target:
        return a.bitcast(type)
    word = 8 if total % 32 else 32
    source, target = (bits if bits < 8 else word for bits in (source, target))
    a = a.bitcast(f"<{total // source} x i{source}>").to("i32")
    # For each lane of the result, the lanes that overlap it, each with how far to its left it starts.
    overlaps = [
        [(first // source, first - start) for first in range(start - start % source, start + target, source)]
        for start in range(0, total, target)
    ]
    packed = e.code.const(f"<{len(overlaps)} x i32>", 0)
    for pieces in itertools.zip_longest(*overlaps, fillvalue=(total // source, 0)):  # the filler is a lane of zeros
        left, right = (e.code.vector([e.code.const("i32", max(0, way * by)) for _, by in pieces]) for way in (1, -1))
        packed |= a.shuffle([lane for lane, _ in pieces], e.code.const(a.type, 0)) << left >> right
    return packed.to(f"i{target}").bitcast(type)


@_rule("vector.broadcast", "vector.splat")
def _broadcast(e: _Emitter, op: Op, a: Val) -> Val:
    return e.code.splat(a[0] if lanes_of(a.type) else a, lanes_of(_result_type(op)) or 1)


@_rule("vector.from_elements")
def _from_elements(e: _Emitter, op: Op, *elements: Val) -> Val:
    return e.code.vector(elements)


@_rule("vector.to_elements")
def _to_elements(e: _Emitter, op: Op, a: Val) -> list[Val]:
    return [a[lane] for lane in range(len(op.results))]


@_rule("vector.extract", "llvm.extractelement")
def _extract(e: _Emitter, op: Op, a: Val, *position: Val) -> Val:
    return a[position[0] if position else op.get("static_position")[0]]


@_rule("vector.shuffle")
def _shuffle(e: _Emitter, op: Op, a: Val, b: Val) -> Val:
    """MLIR's operands may differ in length; LLVM's may not."""
    left, right = lanes_of(a.type) or 1, lanes_of(b.type) or 1
    lanes = max(left, right)
    a, b = (v if n == lanes else v.shuffle([i % n for i in range(lanes)]) for v, n in ((a, left), (b, right)))
    return a.shuffle([max(i, 0) if i < left else i - left + lanes for i in op.get("mask")], b)


@_rule("vector.interleave")
def _interleave(e: _Emitter, op: Op, a: Val, b: Val) -> Val:
    lanes = lanes_of(a.type) or 1
    return a.shuffle([i // 2 + lanes * (i % 2) for i in range(2 * lanes)], b)


@_rule("vector.extract_strided_slice")
def _slice(e: _Emitter, op: Op, a: Val) -> Val:
    (first,), (count,) = op.get("offsets"), op.get("sizes")
    return a.shuffle(range(first, first + count))


# Memory


@_rule("llvm.alloca")
def _alloca(e: _Emitter, op: Op, count: Val) -> Val:
    nbytes = int(op.text("elem_type").removeprefix("!llvm.array<").removesuffix(" x i8>"))
    return e.code.allocate(int(count.ref) * nbytes, op.get("alignment"))


@_rule("llvm.getelementptr")
def _offset(e: _Emitter, op: Op, base: Val, *offset: Val) -> Val:
    moved = base + (offset[0] if offset else op.get("rawConstantIndices")[0])
    if base.ref in e.roots:
        e.roots[moved.ref] = e.roots[base.ref]
    return moved


@_rule("llvm.load")
def _load(e: _Emitter, op: Op, address: Val) -> Val:
    return e.code.load(address, _result_type(op), op.get("alignment"))


@_rule("llvm.store")
def _store(e: _Emitter, op: Op, value: Val, address: Val) -> None:
    e.code.root = e.roots.get(address.ref)
    e.code.store(address, value, op.get("alignment"))


@_rule("fly.shared_memory")
def _shared_memory(e: _Emitter, op: Op) -> Val:
    return e.code.shared_memory() + op.get("offset")


# Threads and control flow


@_rule("gpu.thread_id", "gpu.block_id", "gpu.block_dim", "gpu.grid_dim")
def _special(e: _Emitter, op: Op) -> Val:
    return e.code.special(op.name.removeprefix("gpu."), op.text("dimension").rstrip(">")[-1]).to("i64")


@_rule("gpu.barrier")
def _barrier(e: _Emitter, op: Op) -> None:
    e.code.block_barrier()


@_rule("fly.require")
def _require(e: _Emitter, op: Op, condition: Val, *details: Val) -> None:
    e.code.check(condition, op.get("message"), *details)


@_rule("fly.print")
def _print(e: _Emitter, op: Op, *values: Val) -> None:
    e.code.print(op.get("texts"), op.get("conversions"), values)


@_rule("fly.call")
def _call(e: _Emitter, op: Op, *arguments: Val) -> Val | None:
    signature, effects = op.get("signature"), "willreturn memory(read)" if op.get("pure") else "convergent"
    result = e.code.call(llvm_type(signature[0]), entry_symbol(op.get("symbol"), signature), *arguments, tail=effects)
    return result if op.results else None


def _assign(variables: Sequence[Variable], values: Sequence[Val]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)


def _read(variables: Sequence[Variable]) -> list[Val]:
    return [variable.get() for variable in variables]


@_rule("scf.if")
def _if(e: _Emitter, op: Op, condition: Val) -> list[Val]:
    results, (then, otherwise) = e.variables(op.results), op.regions
    end = e.code.label()
    with e.code.when(condition):
        _assign(results, e.block(then))
        e.code.jump(end)
    _assign(results, e.block(otherwise))
    e.code.place(end)
    return _read(results)


@_rule("scf.for")
def _for(e: _Emitter, op: Op, start: Val, stop: Val, step: Val, *initial: Val) -> list[Val]:
    counter, carried = e.code.variable(start.type, start), e.variables(op.results)
    _assign(carried, initial)
    with e.code.forever() as end:
        index = counter.get()
        e.code.branch(index < stop, end)
        _assign(carried, e.block(op.regions[0], [index, *_read(carried)]))
        counter.set(index + step)
    return _read(carried)


@_rule("scf.while")
def _while(e: _Emitter, op: Op, *initial: Val) -> list[Val]:
    carried, (before, after) = e.variables(op.operands), op.regions
    _assign(carried, initial)
    with e.code.forever() as end:
        condition, *results = e.block(before, _read(carried))
        e.code.branch(condition, end)
        _assign(carried, e.block(after, results))
    return results
