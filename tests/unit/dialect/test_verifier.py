import re

import pytest
from folders import FILECHECK
from support import entry_module, reducer

import hlo_dialect as hlo
from hlo_dialect import ops
from hlo_dialect.values.shapes import Shape
from hlo_dialect.xdsl_private import nested_ops

EVERY_OPCODE = FILECHECK / "hlo_dialect/Inputs/every_opcode.hlo"
# Nothing but the text says what shape these have.
FREE_SHAPE = {"custom-call", "bitcast", "rng", "iota", "reshape"}


def test_a_wrong_shape_is_caught_on_every_op():
    module, accepted = hlo.parse(EVERY_OPCODE.read_text()), set()
    for op in nested_ops(module):
        if isinstance(op, ops.HloOp):
            right = op.shape
            op.set_shape(right.with_dims((*right.dims, 1)) if right.is_array else Shape("f32"))
            try:
                op.check()
                accepted.add(op.opcode)
            except hlo.HloError as error:
                assert error.op is op
            op.set_shape(right)
    assert accepted == FREE_SHAPE | {"broadcast", "rng-bit-generator"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("f32[4] add(x)", "expected 2 operands, found 1"),
        ("f32[4] add(x, i)", "element types of f32[4] and s32[4] differ"),
        ("f32[4] add(x, m)", "dimensions of f32[4] and f32[4,3] differ"),
        ("s32[4] sine(i)", "float or complex elements"),
        ("pred[4] compare(x, x), direction=LESS", "direction is LESS; expected one of EQ"),
        ("f32[4] select(x, x, x)", "predicate must be pred"),
        ("f32[3,5] broadcast(x), dimensions={1}", "does not fit"),
        ("f32[5] reshape(x)", "has 4 elements"),
        ("f32[4,3] transpose(m), dimensions={0,0}", "not a permutation"),
        ("f32[5] slice(x), slice={[0:5]}", "[0:5] is not within"),
        ("f32[0] pad(x, zero), padding=-3_-2", "crops more"),
        ("f32[5] dynamic-slice(x, s32[] constant(0)), dynamic_slice_sizes={5}", "does not fit"),
        ("f32[] reduce(x, x), dimensions={0}, to_apply=add", "initial value must be f32[]"),
        ("f32[] reduce(x, zero), dimensions={1}, to_apply=add", "below the rank"),
        (
            "f32[4] dot(m, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}",
            "contracting dimensions",
        ),
        ("f32[] call(zero), to_apply=add", "add must take (f32[]), but takes (f32[], f32[])"),
        ("f32[4] sort(x), dimensions={0}, to_apply=add", "comparator's result must be pred[]"),
        ("f32[4] get-tuple-element(x), index=0", "must be a tuple"),
        (
            "f32[12] all-gather(x), replica_groups={{0,1}}, dimensions={0}",
            "expected the shape f32[8]",
        ),
    ],
)
def test_the_cause_is_named(line, cause):
    prelude = "x = f32[4] parameter(0) i = s32[4] parameter(1) m = f32[4,3] parameter(2)"
    with pytest.raises(hlo.HloError, match=f"%bad .*{re.escape(cause)}"):
        entry_module(f"{prelude} zero = f32[] constant(0)\nROOT bad = {line}", reducer("add"))


def test_dimensions_compare_by_their_bounds_and_floats_may_mix():
    module = entry_module("""a = f32[<=4] parameter(0) b = bf16[4] parameter(1)
        c = f32[?] parameter(2)
        static = f32[4] add(a, b)
        inferred = add(b, a)
        ROOT r = f32[4] add(static, c)""")
    assert "%inferred = f32[<=4]{0} add" in hlo.to_hlo_text(module)


MLIR = """func.func @main(%x: tensor<f32>) -> tensor<f32> {{
  {}
  func.return %y : tensor<f32>
}}"""


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            "%y = hlo.negate %z : tensor<f32>\n%z = hlo.abs %x : tensor<f32>",
            "2:3: .* z is used before it is defined",
        ),
        (
            "%y = hlo.negate %x {control_predecessors = #hlo.dims<[3]>} : tensor<f32>",
            "control_id 3",
        ),
        ("%y = hlo.call %x, to_apply = @main : tensor<f32>", "cannot recurse"),
        ("%y = hlo.call %x, to_apply = @mian : tensor<f32>", "did you mean 'main'"),
        ('%y = hlo.negate %x {note = "' + "never closed " * 9, "2:30: .* no closing quote"),
        ("%y = hlo.negate %x {sharding = 3} : tensor<f32>", "must be a #hlo.sharding"),
        (
            "%y = hlo.fusion kind = kLoop : tensor<f32> calls() { hlo.return %x : tensor<f32> }",
            "%x is not defined inside",
        ),
    ],
)
def test_what_only_mlir_can_get_wrong(body, cause):
    with pytest.raises(hlo.HloError, match=cause):
        hlo.parse(MLIR.format(body))


def test_xdsl_verifies_the_same():
    module = hlo.parse("a = f32[2] parameter(0) b = f32[3] negate(a)", verify=False)
    with pytest.raises(hlo.HloError, match=r"%b .* expected the shape f32\[2\]"):
        module.verify()
