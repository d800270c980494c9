"""XLA's edge cases, and the ops that JAX does not emit, with the values written out."""

import re

import numpy as np
import pytest
from support import assert_same, both_engines, entry_module, reducer
from xdsl.interpreter import OpCounter

import hlo_dialect as hlo
from hlo_dialect.interpreters.reference.engine import ReferenceInterpreter
from hlo_dialect.interpreters.reference.semantics import IMPLEMENTATIONS
from hlo_dialect.ops.base import OPS_BY_OPCODE
from hlo_dialect.values.layouts import scan_shape
from hlo_dialect.values.literals import Literal

COMPUTATIONS = (
    reducer("add") + reducer("maximum") + reducer("subtract")
    + """
    by_magnitude { a = f32[] parameter(0) b = f32[] parameter(1)
      ROOT r = pred[] compare(subtract(abs(a), abs(b)), f32[] constant(0)), direction=LT }
    by_bits { a = f32[] parameter(0) b = f32[] parameter(1)
      i = s32[] bitcast(negate(a)) j = s32[] bitcast(negate(b))
      ROOT r = pred[] compare(not(i), not(j)), direction=LT }
    step { x = f32[] parameter(0) carry = f32[] parameter(1) next = f32[] add(x, carry)
      ROOT r = (f32[], f32[]) tuple(carry, next) }
    halved { p = f32[] parameter(0) ROOT r = f32[] divide(p, f32[] constant(2)) }
    negated { p = f32[] parameter(0) ROOT r = f32[] negate(p) }
    above_one { p = f32[] parameter(0) ROOT r = pred[] compare(p, f32[] constant(1)), direction=GT }
    shrunk { p = f32[] parameter(0) ROOT r = f32[] while(p), condition=above_one, body=halved }
    """
)  # fmt: skip

# The instruction on a, b and c; their values; the result.
CASES = [
    ("add(a, b)", "s8[2] {127, -128}", "s8[2] {1, -1}", "s8[2] {-128, 127}"),
    ("multiply(a, a)", "s4[2] {7, -3}", "s4[2] {1, -7}"),
    ("abs(a)", "s32[1] {-2147483648}", "s32[1] {-2147483648}"),
    ("divide(a, b)", "s8[4] {-7, 7, -128, 0}", "s8[4] {2, 0, -1, 0}", "s8[4] {-3, -1, -128, -1}"),
    ("divide(a, b)", "u4[2] {7, 7}", "u4[2] {2, 0}", "u4[2] {3, 15}"),
    ("remainder(a, b)", "s8[3] {-7, 7, -128}", "s8[3] {2, 0, -1}", "s8[3] {-1, 7, 0}"),
    (
        "power(a, b)",
        "s32[5] {2, 2, 1, -1, 0}",
        "s32[5] {33, -1, -5, -5, 0}",
        "s32[5] {0, 0, 1, -1, 1}",
    ),
    ("shift-left(a, b)", "s8[3] {1, 1, 1}", "s8[3] {7, 8, -1}", "s8[3] {-128, 0, 0}"),
    ("shift-right-logical(a, b)", "s4[3] {-1, -1, -1}", "s4[3] {1, 4, -1}", "s4[3] {7, 0, 0}"),
    (
        "shift-right-arithmetic(a, b)",
        "u8[3] {128, 128, 64}",
        "u8[3] {1, 200, 8}",
        "u8[3] {192, 255, 0}",
    ),
    ("mulhi(a, b)", "s64[2] {-1, 4611686018427387904}", "s64[2] {1, -8}", "s64[2] {-1, -2}"),
    ("count-leading-zeros(a)", "s16[3] {0, 1, -1}", "s16[3] {16, 15, 0}"),
    (
        "convert(a)",
        "f32[5] {nan, inf, -1e10, -1.9, 2147483648}",
        "s32[5] {0, 2147483647, -2147483648, -1, 2147483647}",
    ),
    (
        "convert(a)",
        "f64[3] {-0.9, 1.8446744073709552e19, 1e19}",
        "u64[3] {0, 18446744073709551615, 10000000000000000000}",
    ),
    ("convert(a)", "f64[1] {1.0039062500000002}", "bf16[1] {1.0078125}"),
    ("convert(a)", "f32[3] {nan, -0, 0.1}", "pred[3] {true, false, true}"),
    (
        "maximum(a, b)",
        "f32[4] {nan, 1, 0, -0}",
        "f32[4] {1, nan, -0, 0}",
        "f32[4] {nan, nan, 0, 0}",
    ),
    ("minimum(a, b)", "bf16[3] {nan, 0, -0}", "bf16[3] {1, -0, 0}", "bf16[3] {nan, -0, -0}"),
    (
        "compare(a, b), direction=LT, type=TOTALORDER",
        "f32[4] {-nan, -0, inf, nan}",
        "f32[4] {-inf, 0, nan, nan}",
        "pred[4] {1, 1, 1, 0}",
    ),
    ("sign(a)", "f16[4] {-0, 0, nan, -3}", "f16[4] {-0, 0, nan, -1}"),
    ("round-nearest-afz(a)", "f32[4] {0.49999997, -0.5, 2.5, -0.2}", "f32[4] {0, -1, 3, -0}"),
    ("complex(a, b)", "f32[1] {1}", "f32[1] {inf}", "c64[1] {(1, inf)}"),
    (
        "reduce-precision(a), exponent_bits=5, mantissa_bits=1",
        "f32[4] {1.25, 1.75, 60000, -1e-5}",
        "f32[4] {1, 2, inf, -0}",
    ),
    (
        "stochastic-convert(a, b)",
        "f32[3] {1.5, 1.5, -1.25}",
        "u32[3] {2147483647, 2147483648, 0}",
        "s8[3] {2, 1, -2}",
    ),
    ("bitcast-convert(a)", "u16[1] {4660}", "u4[1,4] {{4, 3, 2, 1}}"),
    ("bitcast(a)", "s32[2,3]{0,1} {{1, 2, 3}, {4, 5, 6}}", "s32[6] {1, 4, 2, 5, 3, 6}"),
    ("reduce(a, b), dimensions={0}, to_apply=add", "f32[0,2] {}", "f32[] 7", "f32[2] {7, 7}"),
    ("reduce(a, b), dimensions={0}, to_apply=subtract", "f32[3] {1, 2, 3}", "f32[] 10", "f32[] 4"),
    (
        "reduce(a, b), dimensions={0}, to_apply=maximum",
        "f32[3] {-0, 0, -0}",
        "f32[] -inf",
        "f32[] 0",
    ),
    (
        "dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}",
        "f32[1,0] {{}}",
        "f32[0,2] {}",
        "f32[1,2] {{0, 0}}",
    ),
    (
        "dot(a, a), lhs_contracting_dims={0}, rhs_contracting_dims={0}",
        "s8[2] {100, 100}",
        "s32[] 20000",
    ),
    ("pad(a, b), padding=1_1_3", "f32[0] {}", "f32[] 5", "f32[2] {5, 5}"),
    (
        "dynamic-slice(a, b), dynamic_slice_sizes={2}",
        "f32[3] {1, 2, 3}",
        "u64[] 18446744073709551615",
        "f32[2] {2, 3}",
    ),
    (
        "sort(a), dimensions={0}, to_apply=by_magnitude",
        "f32[5] {3, -1, -3, 1, 0}",
        "f32[5] {0, -1, 1, 3, -3}",
    ),
    ("topk(a), k=3", "f32[5] {1, nan, -0, 1, 0}", "(f32[3], s32[3]) ({nan, 1, 1}, {1, 0, 3})"),
    ("map(a), dimensions={0}, to_apply=shrunk", "f32[3] {0.3, 3, 8}", "f32[3] {0.3, 0.75, 1}"),
    (
        "scan(a, b), dimensions={0}, num_carries=1, is_reverse=true, to_apply=step",
        "f32[3] {1, 2, 3}",
        "f32[] 0",
        "(f32[3], f32[]) ({5, 3, 0}, 6)",
    ),
    (
        "conditional(a, b, b), branch_computations={halved, negated}",
        "s32[] -1",
        "f32[] 4",
        "f32[] -4",
    ),
    (
        "cholesky(a)",
        "f32[2,2,2] {{{4, 2}, {99, 10}}, {{-1, 0}, {0, 1}}}",
        "f32[2,2,2] {{{2, 1}, {0, 3}}, {{nan, nan}, {nan, nan}}}",
    ),
    (
        "triangular-solve(a, b), lower=true, transpose_a=TRANSPOSE",
        "f32[2,2] {{2, 99}, {1, 4}}",
        "f32[1,2] {{2, 9}}",
        "f32[1,2] {{1, 2}}",
    ),
    (
        "ragged-dot(a, b, c), lhs_contracting_dims={1}, rhs_contracting_dims={1}, "
        "lhs_ragged_dims={0}, rhs_group_dims={0}",
        "f32[4,1] {{1}, {2}, {3}, {4}}",
        "f32[2,1,1] {{{10}}, {{100}}}",
        "s32[2] {1, 2}",
        "f32[4,1] {{10}, {200}, {300}, {0}}",
    ),
    (
        "ragged-dot(a, b, c), lhs_contracting_dims={1}, rhs_contracting_dims={0}, "
        "lhs_ragged_dims={1}",
        "f32[1,3] {{1, 2, 3}}",
        "f32[3,1] {{1}, {10}, {100}}",
        "s32[2] {2, 1}",
        "f32[2,1,1] {{{21}}, {{300}}}",
    ),
    (
        "scaled-dot(a, a, b, c), lhs_contracting_dims={0}, rhs_contracting_dims={0}",
        "f32[4] {1, 1, 2, 2}",
        "f8e8m0fnu[2] {4, 1}",
        "bf16[] 1",
        "f32[] 16",
    ),
    ("all-reduce(a), replica_groups={{0},{1}}, to_apply=add", "f32[1] {3}", "f32[1] {3}"),
    ("all-gather(a), dimensions={0}", "f32[1] {3}", "f32[1] {3}"),
    ("collective-permute(a), source_target_pairs={}", "f32[1] {3}", "f32[1] {0}"),
    ("negate-done(((f32[1]), f32[1], s32[]) negate-start(a))", "f32[1] {3}", "f32[1] {-3}"),
    ("copy-done((f32[1], f32[1], u32[]) copy-start(a))", "f32[1] {3}", "f32[1] {3}"),
    ("add-dependency(a, token[] after-all())", "f32[1] {3}", "f32[1] {3}"),
    (
        'custom-call(a), custom_call_target="TopK"',
        "f32[1,3] {{1, 3, 2}}",
        "(f32[1,1], s32[1,1]) ({{3}}, {{1}})",
    ),
]


def split(spelled):
    shape, literal = re.fullmatch(r"(\(.*?\)|\S+) (.*)", spelled).groups()
    return shape, Literal.parse(literal, scan_shape(shape, 0)[0]).value


@both_engines
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].partition("(")[0])
def test_case(run, case):
    instruction, *operands, (shape, expected) = case[0], *map(split, case[1:])
    lines = [f"{'abc'[n]} = {each} parameter({n})" for n, (each, _) in enumerate(operands)]
    module = entry_module("\n".join([*lines, f"ROOT r = {shape} {instruction}"]), COMPUTATIONS)
    result = run(module, *(value for _, value in operands))
    if instruction.startswith("complex"):
        result, expected = result.view("f4"), expected.view("f4")
    assert_same(result, expected)


def test_every_op_has_an_implementation():
    assert set(IMPLEMENTATIONS) == set(OPS_BY_OPCODE.values())


@both_engines
@pytest.mark.parametrize(
    ("instruction", "reason"),
    [
        ("f32[2] all-reduce(x), replica_groups={{0,1}}, to_apply=add", "between devices"),
        ("f32[4] all-gather(x), dimensions={0}", "between devices"),
        ("(f32[2], token[]) infeed(token[] after-all())", "host program"),
        (
            'f32[2] custom-call(x), custom_call_target="xla_ffi_python_cpu_callback"',
            "host callback",
        ),
        ('f32[2] custom-call(x), custom_call_target="mystery"', 'nothing implements "mystery"'),
        ("f32[2] constant({...})", "left out of the dump"),
    ],
)
def test_what_cannot_run_says_why(run, instruction, reason):
    module = entry_module(f"x = f32[2] parameter(0) ROOT culprit = {instruction}", COMPUTATIONS)
    with pytest.raises(hlo.HloError, match=f"%culprit .*{reason}"):
        run(module, np.ones(2, np.float32))


@both_engines
def test_shardings_and_replica_counts_do_not_prevent_a_run(run):
    module = hlo.parse("""HloModule m, replica_count=4, num_partitions=2
        ENTRY main { x = u32[2] parameter(0), sharding={devices=[2]0,1}
          ROOT r = u32[2] add(x, u32[2] constant({1, 1})), sharding={maximal device=1} }""")
    assert run(module, [1, 2]).tolist() == [2, 3]


@both_engines
def test_random_numbers_lie_in_their_range_and_repeat_from_run_to_run(run):
    module = entry_module("""low = bf16[] constant(1) high = bf16[] constant(2)
        a = bf16[3000] rng(low, high), distribution=rng_uniform
        b = bf16[3000] rng(low, high), distribution=rng_uniform
        ROOT r = (bf16[3000], bf16[3000]) tuple(a, b)""")
    a, b = run(module)
    assert a.min() == 1 and 1.9 < a.max() < 2
    assert (a != b).any()
    assert_same(run(module), (a, b))


@both_engines
def test_a_custom_call_can_be_registered(run):
    hlo.register_custom_call("repeat", lambda op, x: np.tile(x, op.shape.size // 2))
    hlo.register_custom_call("too_wide", lambda op, x: x.astype(np.float64))
    text = 'x = f32[2] parameter(0) ROOT r = f32[{}] custom-call(x), custom_call_target="{}"'
    assert run(entry_module(text.format(4, "repeat")), [1, 2]).tolist() == [1, 2, 1, 2]
    with pytest.raises(hlo.HloError, match=r"%r .* must be f32\[2\], not f64\[2\]"):
        run(entry_module(text.format(2, "too_wide")), [1, 2])


@pytest.mark.parametrize(
    "instruction",
    [
        "f32[] reduce(x, zero), dimensions={0}, to_apply=subtract",
        "f32[4096] sort(x), dimensions={0}, to_apply=by_magnitude",
        "f32[4096] sort(x), dimensions={0}, to_apply=by_bits",
        "f32[4094] reduce-window(x, zero), window={size=3}, to_apply=subtract",
        "f32[4096] map(x), dimensions={0}, to_apply=halved",
    ],
)
def test_called_computations_run_on_whole_arrays(instruction):
    body = f"x = f32[4096] parameter(0) zero = f32[] constant(0) ROOT r = {instruction}"
    interpreter, counter = ReferenceInterpreter(entry_module(body, COMPUTATIONS)), OpCounter()
    interpreter.listeners = (counter,)
    interpreter.run([np.random.default_rng(0).standard_normal(4096, np.float32)])
    assert 3 < counter.ops.total() < 1000


@both_engines
def test_a_comparator_may_bitcast(run):
    body = "ROOT r = f32[4] sort(f32[4] parameter(0)), dimensions={0}, to_apply=by_bits"
    result = run(entry_module(body, COMPUTATIONS), np.float32([2, -2, 1, -1]))
    assert_same(result, np.float32([-2, -1, 2, 1]))


@both_engines
@pytest.mark.parametrize(("element", "signalling"), [("f16", 0x7C01), ("bf16", 0x7F81)])
def test_a_signalling_nan_keeps_its_bits(run, element, signalling):
    module = entry_module(f"""p = u16[2] parameter(0)  x = {element}[2] bitcast-convert(p)
        turned = reverse(x), dimensions={{0}}
        less = compare(x, turned), direction=LT, type=TOTALORDER
        minus = negate(x)
        r = tuple(less, u16[2] bitcast-convert(minus), u16[2] bitcast-convert(abs(minus)))""")
    bits = np.uint16([signalling, signalling | (0x200 if element == "f16" else 0x40)])
    assert_same(run(module, bits), (np.array([True, False]), bits | 0x8000, bits))


@both_engines
@pytest.mark.parametrize(
    ("element", "dtype", "sign"), [("s64", "i8", 1), ("s64", "i8", -1), ("u64", "u8", 1)]
)
def test_a_long_integer_is_rounded_once(run, element, dtype, sign):
    module = entry_module(f"x = {element}[3] parameter(0) r = bf16[3] convert(x)")
    result = run(module, np.array([sign * (2**60 + 2**52 + speck) for speck in (1, 0, -1)], dtype))
    assert result.astype(float).tolist() == [sign * n for n in (2**60 + 2**53, 2**60, 2**60)]


@both_engines
def test_a_subnormal_logistic(run):
    result = run(entry_module("x = f64[] parameter(0) r = logistic(x)"), -711.0)
    assert result == pytest.approx(np.exp(-711.0), rel=1e-12, abs=0)
