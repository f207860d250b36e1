"""Each construct of docs/control_flow.md, against Python itself wherever Python can run it."""

import argparse
import collections
import dataclasses
import functools
import types

import pytest
import torch

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx


def test_conditions(same):
    def by_value_not_by_syntax(x):
        flag, static = x < 3, 1 < 5 < 3
        if static:
            raise AssertionError
        if flag:
            y = 1
        elif x % 2:
            y = x
        else:
            y = -x
        return y

    def operands_come_out(x):
        return (x and 7) + (x % 3 or 10) + (not x) + (list(range(0)) or [4])[0] + len("".strip() or "ab")

    def division_stays_guarded(x):
        return (100 // x if x else 0) + (x != 0 and 7 % x) + (0 < x < 90 // x)

    def middle_is_evaluated_once(x):
        calls = []
        inside = 0 <= (calls.append(1) or x) < 9
        return inside + 10 * len(calls)

    def side_effects_stay_on_their_side(x):
        n = 0

        def bump():
            nonlocal n
            n += 1
            return n

        y = bump() if x > 2 else 0
        z = 0 < x < bump() + 4 or bump()
        return n * 100 + y * 10 + z

    def membership(x):
        return (x in {1, 5}) + 2 * (x not in (2, 3)) + 4 * (x in {7: 0}) + 8 * (x in range(0, 9, 4)) + 16 * (3 in [x])

    def built_ins(x):
        nearest = min([(3, 30), (x, 40), (9, 50)], key=lambda pair: abs(pair[0] - 5))[1]
        return max(x, 2, -x) + min(x * i for i in (1, 2)) + int(x / 4) + float(x) / 2 + bool(x) + nearest

    def structures_are_chosen(x):
        p, (q, r) = (x, [1, 2]) if x > 0 else (0, [x, 5])
        return p + q * r

    same(
        by_value_not_by_syntax, operands_come_out, division_stays_guarded, middle_is_evaluated_once,
        side_effects_stay_on_their_side, membership, built_ins, structures_are_chosen,
    )  # fmt: skip


def test_loops(same):
    def downward(x):
        total, i = 0, -1
        for i in range(x, 0, -3):
            total += i
        return total * 100 + i

    def bound_by_the_loop(x):
        for i in range(abs(x) + 1):
            last = i * i
        return last + i

    def bound_by_an_earlier_iteration(x):
        n = abs(x) + 1
        while n > 0:
            n -= 1
            if n % 3:
                continue
            seen = n + x
        return seen

    def bound_by_an_earlier_outer_iteration(x):
        total = 0
        for i in range(3):
            for j in range(2 - i):
                inner = x + j
            total += inner
        return total + j

    def search(x):
        for d in range(2, x):
            if x % d == 0:
                break
        else:
            return -1
        return d

    def collatz(x):
        steps = 0
        while x > 1:
            x, steps = 3 * x + 1 if x % 2 else x // 2, steps + 1
            if steps == 12:
                break
        else:
            steps += 100
        return steps

    def unrolled_with_a_run_time_break(x):
        total = 0
        for name, weight in {"a": 3, "bb": 5, "ccc": 7}.items():
            if x < weight:
                break
            total += len(name) * weight
        return total

    def temporary_of_an_unrolled_loop(x):
        for i in fx.range_constexpr(2):
            if x > i:
                if x % 3:
                    step = x
                else:
                    continue
                x += step
        return x

    def never_repeats(x):
        for i in range(x):
            if x % 2:
                x += 5
                return x
            return i
        return x

    def static_while(x):
        n = 3
        while fx.const_expr(n):
            x, n = x + [0, 1, 2, 3][n], n - 1
        return x

    def near_the_limits(x):
        return sum_of(2**31 - 9, 2**31 - 1, abs(x) + 1) + sum_of(2**40, 2**40 - 9, -abs(x) - 1)

    def sum_of(*bounds):
        total = 0
        for _ in range(*bounds):
            total += 1
        return total

    plain = near_the_limits(1)
    same(
        downward, bound_by_the_loop, bound_by_an_earlier_iteration, bound_by_an_earlier_outer_iteration, search,
        collatz, unrolled_with_a_run_time_break, temporary_of_an_unrolled_loop, never_repeats, static_while,
    )  # fmt: skip
    sum_of = flyc.jit(sum_of)
    same(near_the_limits, expected=lambda x: plain, inputs=[1, -1])


def test_what_is_static(run):
    seen = {}

    def probe(x):
        for i in range(2):
            kind = i.dtype
        for j in fx.range_constexpr(2):
            if j:
                seen["unrolled"] = j
        seen["range"] = kind
        tile = 4
        if x > 100:
            tile = 0
            return 0
        return len([0] * tile)

    assert set(run(probe)[0]) == {4}
    assert seen == {"unrolled": 1, "range": fx.Int32}


def test_explicit_carried_values(same):
    def several(x):
        for i, state in range(0, fx.Int64(x), 2, init=[fx.Int32(1), fx.Float32(0)]):
            assert i.dtype is fx.Index
            out = yield [state[0] + fx.Int32(i), state[1] + 0.5]
        return out[0] + out[1]

    def one(x):
        for i, (total,) in range(0, x, 2, init=[1.0]):
            out = yield total + fx.Float32(i) + 0.5
        return out

    same(several, one, expected=lambda x: 1 + sum(i + 0.5 for i in range(0, x, 2)))


class Slotted:
    __slots__ = ("n", "size")

    def __init__(self):
        self.n, self.size = 0, 3


@dataclasses.dataclass
class Account:
    balance: object
    tile: int = 2

    @functools.cached_property
    def area(self):
        return self.tile**2

    def pay(self, amount):
        self.balance += amount


Point = collections.namedtuple("Point", "x y")


def test_carried_containers(same):
    def nested(x):
        state = {"a": [0, (1, 2.0)], "b": types.SimpleNamespace(p=Point(x, 0))}
        for i in range(x):
            if i % 2:
                state["a"][0] += i
            else:
                state = {"b": types.SimpleNamespace(p=Point(i, state["b"].p.y + 1)), "a": [*state["a"]]}
        return state["a"][0] + 100 * sum(state["b"].p) + state["a"][1][1]

    def two_names_for_one_list(x):
        a = b = [1]
        for _ in range(x):
            a[0] += b[0] % 5 + 1
        return b[0]

    def the_first_value_is_kept(x):
        first = [1, 2]
        now = first
        for _ in range(x):
            now = [now[1] + first[0], now[0]]
        return now[0] * 10 + first[0]

    def changed_and_then_dropped(x):
        a = b = [1]
        if x > 3:
            a[0] = 5
            a = [7]
        return a[0] * 10 + b[0]

    def buffers_swap(x):
        this, other = [0, 1], [0, 0]
        for i in range(x):
            other[0], other[1] = this[1], this[0] + i
            this, other = other, this
        return this[0] * 1000 + other[1]

    def slots_and_static_neighbours(x):
        counter = Slotted()
        for _ in range(x):
            for j in fx.range_constexpr(counter.size):
                counter.n += j
        return counter.n

    def methods(x):
        account = Account(x)
        pay = account.pay
        for i in range(5):
            if i < x:
                pay(i * account.area)
        return account.balance

    def queue(x):
        window = [0, 0]
        for i in range(x):
            window.append(window.pop(0) + i)
        return window[0] * 1000 + window[1]

    def grows_after_a_return(x):
        parts = []
        if x < 0:
            return 0
        parts.append(x)
        return parts[0]

    def function_defined_in_an_arm(x):
        n = 1
        if x > 4:

            def double():
                nonlocal n
                n *= 2

            double()
        return n

    same(
        nested, two_names_for_one_list, the_first_value_is_kept, changed_and_then_dropped, buffers_swap,
        slots_and_static_neighbours, methods, queue, grows_after_a_return, function_defined_in_an_arm,
    )  # fmt: skip


def test_containers_of_the_standard_library(same):
    def changed(x):
        space, table, row = argparse.Namespace(n=1), collections.UserDict(n=1), collections.UserList([1])
        chain, counts = collections.ChainMap({"n": 1}), collections.defaultdict(int, n=1)
        if x > 2:
            space.n, table["n"], row[0], chain["n"], counts["n"] = 2, 20, 200, 2000, 20000
        return space.n + table["n"] + row[0] + chain["n"] + counts["n"]

    same(changed)


@pytest.mark.parametrize("base", [list, dict])
def test_attributes_beside_items_cannot_change(run, base):
    def changed(x):
        mixed = type("Mixed", (base,), {})()
        mixed.n = 1
        if x > 2:
            mixed.n = 5
        return mixed.n

    with pytest.raises(flydsl.CompileError, match="the attributes of a Mixed from outside"):
        run(changed)


def test_carried_values_of_the_language(device):
    @flyc.kernel
    def kernel(table, out):
        n = fx.thread_idx.x
        ring = fx.nvvm.Pipeline(3, releases=1)
        vector, state, pointer = fx.Vector.filled((4, 1), 1, fx.Int32), fx.nvvm.PipelineState(), fx.get_iter(table)
        row, layout, registers = table[0, None], fx.make_layout(n + 1, 2), fx.make_rmem_tensor(2, fx.Int32)
        registers.fill(0)
        for i in range(n):
            state, pointer, layout = ring.next(state), pointer + 2, fx.make_layout(fx.size(layout) + 1, 2)
            registers[i % 2] += 1
            if i % 2:
                vector, row = vector + i, table[i, None]
        assert vector.shape == (4, 1) and isinstance(state, fx.nvvm.PipelineState)
        for k, x in enumerate([vector[3], *state, pointer[0], row[1], fx.cosize(layout), registers[0]]):
            out[n, k] = x

    @flyc.jit
    def launch(table, out):
        kernel(table, out).launch(block=8)

    out = torch.full((8, 7), -1, dtype=torch.int32, device=device)
    launch(torch.arange(32, dtype=torch.int32, device=device).view(8, 4), out)
    for n, row in enumerate(out.tolist()):
        odd = [0, *range(1, n, 2)]
        assert row == [1 + sum(odd), n % 3, n // 3 % 2, 2 * n, 4 * odd[-1] + 1, 4 * n + 1, (n + 1) // 2]


def test_control_flow_on_the_host(device):
    @flyc.kernel
    def add(out, n):
        out[0] += n

    @flyc.jit
    def launch(out, n):
        for i in range(n, 0, -1):
            if i == 2:
                return
            add(out, i).launch()

    out = torch.zeros(1, dtype=torch.int32, device=device)
    launch(out, 5)
    assert out.item() == 5 + 4 + 3


@pytest.mark.parametrize("device", ["cpu"])
def test_checks_at_run_time(run):
    def no_trips(x):
        for i in range(x):
            last = i
        return last

    def zero_step(x):
        for i in range(0, 4, x):
            x += i
        return x

    def asserts(x):
        assert x < 20, "x is {big}"
        return x

    for function, text, line in ((no_trips, "'last' is read before", 3), (zero_step, "step", 1), (asserts, "{big}", 1)):
        with pytest.raises(flydsl.KernelError, match=text) as caught:
            run(function)
        assert caught.value.lineno == function.__code__.co_firstlineno + line


def test_a_name_that_only_one_region_reads_can_be_assigned_in_another(same):
    def two_loops(x):
        total = 0
        for i in range(x):
            total += i
        for i in range(x):  # noqa: B007
            total += 2
        return total

    def two_arms(x):
        total = 0
        if x > 3:
            t = x * x
            total += t
        elif x < 0:
            t = -x
        return total

    same(two_loops, two_arms)
