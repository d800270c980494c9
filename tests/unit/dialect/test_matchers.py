import pytest
from support import entry_module

import hlo_dialect as hlo
from hlo_dialect import matchers as m
from hlo_dialect import ops
from hlo_dialect.computations import name_of

x, y, c = m.variables("x y c")
PARAMETERS = "x = f32[2] parameter(0) y = f32[2] parameter(1) i = s32[] parameter(2)\n"


def matched(pattern, body):
    """What the pattern binds at the root, with names in place of values and ops."""
    found = pattern.match(hlo.root(hlo.entry(entry_module(PARAMETERS + body))))
    return found and {
        key: each if isinstance(each, int | float) else name_of(getattr(each, "result", each))
        for key, each in found.items()
    }


def times(number):
    return f"ROOT r = multiply(f32[2] broadcast(f32[] constant({number})), x)"


def test_commutative_ops_match_either_way_round_and_others_do_not():
    assert matched(m.multiply(x, m.constant(1)), times(1)) == {"x": "x"}
    body = "n = negate(x) ROOT r = subtract(n, y)"
    assert matched(m.subtract(m.negate(x), y), body) == {"x": "x", "y": "y"}
    assert matched(m.subtract(y, m.negate(x)), body) is None


def test_a_variable_is_the_same_wherever_it_occurs():
    pattern = m.add(m.multiply(x, y), x)
    assert matched(pattern, "p = multiply(x, y) ROOT r = add(y, p)") == {"x": "y", "y": "x"}
    assert matched(pattern, "p = multiply(x, x) ROOT r = add(y, p)") is None


@pytest.mark.parametrize(
    ("spelled", "number", "matches"),
    [
        ("0", 0, True),
        ("-0", 0, False),
        ("0", -0.0, False),
        ("-0", -0.0, True),
        ("nan", float("nan"), True),
        ("nan", 0, False),
        ("0.1", 0.1, False),
    ],
)
def test_float_constants_match_exactly(spelled, number, matches):
    assert (matched(m.multiply(x, m.constant(number)), times(spelled)) is not None) == matches


def test_constants():
    assert matched(m.multiply(x, m.constant(c)), times(2.5)) == {"x": "x", "c": 2.5}
    assert matched(m.add(x, m.constant(-0.0)), "ROOT r = add(i, s32[] constant(0))") == {"x": "i"}
    for literal in ("{1, 2}", "{...}"):
        assert (
            matched(m.add(x, m.constant()), f"ROOT r = add(x, f32[2] constant({literal}))") is None
        )


def test_properties_names_tests_and_alternatives():
    body = "j = concatenate(x, y, x), dimensions={0} ROOT r = negate(j)"
    joined = m.concatenate(x, ..., dimensions=[0]).named("joined")
    assert matched(m.negate(joined.used_once()), body) == {"x": "x", "joined": "j"}
    assert matched(m.abs(x) | m.instruction(ops.UnaryOp, y), body) == {"y": "j"}
    assert matched(m.negate(m.concatenate(x, y)), body) is None
    assert matched(m.negate(m.concatenate(..., dimensions=[1])), body) is None
    assert matched(m.negate(joined.where(lambda op: op.shape.size < 6)), body) is None
    assert matched(m.add(x.used_once(), y), "ROOT r = add(x, x)") is None


@pytest.mark.parametrize(
    "inner",
    [
        "n = bf16[2] negate(x)",
        "n = f32[2] negate(x), sharding={replicated}",
        "n = f32[2]{0:S(5)} negate(x)",
        "n = f32[2] negate(x), control-predecessors={y}",
        "d = set-dimension-size(x, i), dimensions={0} n = negate(d)",
        "e = slice(x), slice={[0:0]} n = negate(e)",
    ],
)
def test_what_no_pattern_looks_through(inner):
    assert matched(m.negate(m.negate(x)), "n = negate(x) ROOT r = negate(n)")
    assert matched(m.negate(m.negate(x)), f"{inner} ROOT r = negate(n)") is None


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: m.mutliply, "did you mean 'multiply'"),
        (lambda: m.multiply(x, 1), r"must be a pattern, such as constant\(1\)"),
        (lambda: m.multiply(x), "multiply cannot have 1 operand"),
        (lambda: m.compare(x, y, directon="LT"), "did you mean 'direction'"),
        (lambda: hlo.rule(x), "must begin with an opcode"),
    ],
)
def test_mistakes_in_patterns(mistake, message):
    with pytest.raises((TypeError, AttributeError), match=message):
        mistake()
