import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import entry_module

import hlo_dialect as hlo
from hlo_dialect.computations import enclosing_module
from hlo_dialect.passes.analysis.induction import trip_count
from hlo_dialect.passes.loops.while_to_for import can_transform_while_to_for
from hlo_dialect.values.element_types import element_type
from hlo_dialect.xdsl_private import nested_ops

TESTS = {name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")}
BELOW = "compare(i, k0), direction=LT"


def loops_of(module):
    return [op for op in nested_ops(module) if isinstance(op, hlo.ops.LoopOp)]


def scalar_loop(t, start, condition, body, *numbers):
    """A loop on one scalar `i`. The expressions name the numbers k0, k1 and so on."""
    head = f"i = {t}[] parameter(0) "
    head += " ".join(f"k{n} = {t}[] constant({number})" for n, number in enumerate(numbers))
    module = entry_module(
        f"ROOT loop = {t}[] while({t}[] constant({start})), condition=c, body=b",
        f"c {{ {head} below = pred[] {BELOW} ROOT r = pred[] {condition} }}"
        f"b {{ {head} ROOT r = {t}[] {body} }}",
    )
    return loops_of(module)[0]


@st.composite
def narrow_loops(draw):
    t = draw(st.sampled_from(["s4", "u4", "s8", "u8"]))
    number = st.integers(*element_type(t).integer_range)
    options = st.sampled_from(list(TESTS)), st.sampled_from(["add", "subtract"]), st.booleans()
    return t, *draw(st.tuples(number, number, number, *options))


@settings(max_examples=250)
@given(narrow_loops())
def test_the_count_is_that_of_stepping_however_the_counter_wraps(case):
    t, start, limit, step, direction, opcode, is_flipped = case
    (low, high), i, seen = element_type(t).integer_range, start, []
    while len(seen) <= 256 and TESTS[direction](*((limit, i) if is_flipped else (i, limit))):
        seen.append(i)
        i = (i + (step if opcode == "add" else -step) - low) % (high - low + 1) + low
    condition = f"compare({'k0, i' if is_flipped else 'i, k0'}), direction={direction}"
    loop = scalar_loop(t, start, condition, f"{opcode}(i, k1)", limit, step)
    assert trip_count(loop) == (len(seen) if len(seen) <= 256 else None)
    if not isinstance(bounds := can_transform_while_to_for(loop), str):
        assert list(range(*bounds)) == seen
        module = enclosing_module(loop)
        assert hlo.run_passes(module, "while-to-for")
        hlo.verify(module)
        assert int(hlo.evaluate(module)) == i


@pytest.mark.parametrize(
    ("loop", "trips"),
    [
        (("s64", -(2**63), BELOW, "add(i, k1)", 2**63 - 1, 1), 2**64 - 1),
        (("u32", 0, "compare(i, k0), direction=NE", "add(i, k1)", 1, 3), pow(3, -1, 2**32)),
        (("u32", 0, "compare(i, k0), direction=NE", "add(i, k1)", 1, 2), None),
        (("s32", 0, "compare(i, k0), direction=LE", "add(i, k1)", 2**31 - 1, 1), None),
        (
            ("s32", 0, "compare(add(i, k1), multiply(k0, k0)), direction=LT", "add(i, k1)", 99, 1),
            9800,
        ),
        (("s32", 0, "compare(subtract(k0, i), k1), direction=GT", "add(k1, i)", 1000, 1), 999),
        (("s32", 0, "not(below)", "subtract(i, k1)", -500, 1), 501),
        (("s32", 1, BELOW, "multiply(i, k1)", 1000, 2), 10),
        (("s32", 0, BELOW, "multiply(i, k1)", 1000, 2), None),
        (("s32", 0, BELOW, "add(i, s32[] bitcast(s32[2] constant({1, 2})))", 9), None),
        (("f32", 0, BELOW, "add(i, k1)", 2, 0.25), 8),
        (("u32", 0, "compare(i, u32[] replica-id()), direction=LT", "add(i, k0)", 1), None),
    ],
)
def test_trip_counts(loop, trips):
    assert trip_count(scalar_loop(*loop)) == trips


@pytest.mark.parametrize(("limit", "trips"), [(200, 200), (300, None)])
def test_a_widened_counter_still_wraps_in_its_own_type(limit, trips):
    condition = f"compare(s32[] convert(i), s32[] constant({limit})), direction=LT"
    assert trip_count(scalar_loop("u8", 0, condition, "add(i, k0)", 1)) == trips


CARRIED = """
c { s = (s32[], s32[]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  n = s32[] get-tuple-element(s), index=1
  ROOT r = pred[] compare(i, n), direction=LT }
b { s = (s32[], s32[]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  n = s32[] get-tuple-element(s), index=1
  one = s32[] constant(1)
  ROOT r = (s32[], s32[]) tuple(add(i, one), NEXT_LIMIT) }
f { n = s32[] parameter(0)
  ROOT loop = (s32[], s32[]) while(tuple(s32[] constant(0), n)), condition=c, body=b }
"""


@pytest.mark.parametrize(
    ("next_limit", "second_argument", "trips"),
    [
        ("n", "k", 1000),
        ("opt-barrier(copy(n))", "copy(k)", 1000),
        ("s32[] constant(1000)", "k", 1000),
        ("s32[] constant(5)", "k", 5),
        ("subtract(n, one)", "k", None),
        ("n", "s32[] constant(999)", None),
        ("n", "x", None),
    ],
)
def test_a_carried_limit_must_stay_and_all_callers_agree(next_limit, second_argument, trips):
    module = entry_module(
        f"""x = s32[] parameter(0) k = s32[] constant(1000)
        a = (s32[], s32[]) call(k), to_apply=f
        b = (s32[], s32[]) call({second_argument}), to_apply=f
        ROOT r = tuple(a, b)""",
        CARRIED.replace("NEXT_LIMIT", next_limit),
    )
    assert trip_count(loops_of(module)[0]) == trips


def test_a_long_way_to_the_start_is_no_matter():
    chain = "\n".join(f"n{k + 1} = s32[] add(copy(n{k}), one)" for k in range(1500))
    module = entry_module(
        f"""n0 = s32[] constant(0) one = s32[] constant(1) {chain}
        ROOT r = (s32[], s32[]) call(n1500), to_apply=f""",
        CARRIED.replace("NEXT_LIMIT", "n"),
    )
    assert can_transform_while_to_for(loops_of(module)[0]) == (0, 1500, 1)


def test_an_edited_for_loop_is_counted_as_it_runs():
    module = enclosing_module(scalar_loop("s32", 0, BELOW, "add(i, k1)", 12, 1))
    hlo.run_passes(module, "while-to-for")
    edited = hlo.parse(hlo.to_mlir(module).replace("dense<1>", "dense<5>"))
    assert [trip_count(loops_of(each)[0]) for each in (module, edited)] == [12, 3]
    hlo.run_passes(edited, "while_loop_unroller")
    assert hlo.evaluate(edited) == np.int32(15)


def test_numbers_that_xla_cannot_hold_are_not_noted():
    loop = scalar_loop("u64", 2**63, BELOW, "add(i, k1)", 2**63 + 4, 1)
    hlo.run_passes(enclosing_module(loop), "while-loop-trip-count-annotator")
    assert hlo.get_attribute(loop.result, "backend_config") == '{"known_trip_count":{"n":"4"}}'
