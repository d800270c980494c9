"""Dynamic dimension inference. CamelCase names are those of XLA's tests of the same behaviour."""

import numpy as np
import pytest
from support import after_passes, assert_same, entry_module, reducer

import hlo_dialect as hlo
from hlo_dialect import ops
from hlo_dialect.bindings import bind_dynamic_size, bindings_of
from hlo_dialect.computations import name_of
from hlo_dialect.passes.dynamic.sizes import (
    custom_calls,
    infer_dynamic_dimensions,
    register_custom_call_sizes,
)
from hlo_dialect.values.shapes import shape_of
from hlo_dialect.xdsl_private import nested_ops

CALLED = (
    reducer("add")
    + """
two_sums { a = f32[] parameter(0) b = f32[] parameter(1) c = f32[] parameter(2)
    d = f32[] parameter(3) ROOT r = (f32[], f32[]) tuple(add(a, c), add(b, d)) }
at_least { a = f32[] parameter(0) b = f32[] parameter(1) ROOT r = compare(a, b), direction=GE }
by_first { a = f32[] parameter(0) b = f32[] parameter(1) c = f32[] parameter(2)
    d = f32[] parameter(3) ROOT r = compare(a, b), direction=LT }
"""
)
SIZES = "n = s32[] parameter(0) m = s32[] parameter(1) k = s32[] parameter(2)\n"
ZERO = "zero = f32[] constant(0)\n"


def named(module, name):
    main = hlo.entry(module)
    listed = [*main.ops, *nested_ops(module)]
    values = [*main.args, *(x for op in listed for x in op.results)]
    return next(value for value in values if name_of(value) == name)


def bound_module(text, called=CALLED, **bindings):
    """`x="_n"` binds dimension 1 of x to n; for a tuple, each element has such a string."""
    module = entry_module(SIZES + text, called)
    for name, letters in bindings.items():
        nested = not isinstance(letters, str)
        for position, each in enumerate(letters if nested else [letters]):
            for dimension, size in enumerate(each):
                if size != "_":
                    bind_dynamic_size(
                        module,
                        parameter=named(module, name).index,
                        index=[position] * nested,
                        dimension=dimension,
                        size_parameter=named(module, size).index,
                    )
    return module


def spelled(dimensions, value):
    """For each array, a letter for each size: `_` if it is static, `?` if it is computed."""

    def letter(size):
        return "_" if size is None else name_of(size) or "?"

    return " ".join(
        "".join(letter(dimensions.size(value, d, index)) for d in range(leaf.rank))
        for index, leaf in shape_of(value).indexed_leaves()
    )


def x_of(shape):
    return f"x = {shape} parameter(3)\n"


def xy_of(first, second):
    return f"{x_of(first)} y = {second} parameter(4)\n"


CUBE, GRID = x_of("f32[1,2,2]") + ZERO, x_of("f32[5,7]")
POOL = "window={size=1x2x2 stride=1x2x2}"
# The instructions, the bindings, and the sizes of `r`.
CASES = {
    "ElementwiseTest": (CUBE + "r = negate(x)", {"x": "_n_"}, "_n_"),
    "ReduceTestI": (
        CUBE + "r = reduce(negate(x), zero), dimensions={0,2}, to_apply=add",
        {"x": "_n_"},
        "n",
    ),
    "ReduceTestII": (
        CUBE + "r = reduce(negate(x), zero), dimensions={1}, to_apply=add",
        {"x": "__n"},
        "_n",
    ),
    "VariadicReduce": (
        CUBE + "y = f32[1,2,2] parameter(4)"
        " r = reduce(negate(x), negate(y), zero, zero), dimensions={1}, to_apply=two_sums",
        {"x": "__n"},
        "_n _n",
    ),
    "DotTest": (
        xy_of("f32[3,2]", "f32[2,1]")
        + "r = dot(x, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}",
        {"x": "nn", "y": "n_"},
        "n_",
    ),
    "DotTestBatch": (
        xy_of("f32[4,128,2,8]", "f32[4,128,2,8]") + "r = dot(x, y), lhs_batch_dims={0,2},"
        " rhs_batch_dims={0,2}, lhs_contracting_dims={3}, rhs_contracting_dims={3}",
        {"x": "n___"},
        "n___",
    ),
    "DotTestMultiContracting": (
        xy_of("f32[2,2,8,64]", "f32[2,2,512]")
        + "r = dot(x, y), lhs_contracting_dims={0,1}, rhs_contracting_dims={0,1}",
        {"x": "nn__", "y": "nn_"},
        "___",
    ),
    "ConvolutionTest": (
        xy_of("f32[3,2]", "f32[2,1]") + "r = f32[1,3] convolution(x, y), dim_labels=bf_io->fb",
        {"x": "nn"},
        "_n",
    ),
    "TransposeTest": (
        x_of("f32[1,2,3]") + "r = transpose(x), dimensions={2,1,0}",
        {"x": "nmk"},
        "kmn",
    ),
    "NonDescendingTransposeTest": (
        x_of("f32[1,2,3]") + "r = transpose(x), dimensions={2,0,1}",
        {"x": "nmk"},
        "knm",
    ),
    "ReshapeTest": (
        x_of("f32[2,3,4,5,6]") + "r = f32[6,4,1,5,2,3] reshape(x)",
        {"x": "__nn_"},
        "_n_n__",
    ),
    "ReshapeInferredDimensionTest": (
        x_of("f32[4,5]") + "r = f32[1,4,5] reshape(x), inferred_dimension=0",
        {"x": "n_"},
        "?__",
    ),
    "ReshapeTestMajorDimension": (
        x_of("f32[32,10,4]") + "r = f32[320,4] reshape(x)",
        {"x": "n__"},
        "?_",
    ),
    "ReshapeIntoScalar": (x_of("f32[1]") + "r = f32[] reshape(x)", {"x": "n"}, ""),
    "GatherTest": (
        xy_of("s32[20,10]", "s32[32,20]") + "r = gather(x, y), offset_dims={2},"
        " collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=2, slice_sizes={1,10}",
        {"y": "n_"},
        "n__",
    ),
    "BroadcastTest": (
        x_of("f32[2]") + "r = f32[3,2,4] broadcast(x), dimensions={1}",
        {"x": "n"},
        "_n_",
    ),
    "ReduceWindowBatchTest": (
        x_of("f32[2,4,4]") + ZERO + f"r = reduce-window(x, zero), {POOL}, to_apply=add",
        {"x": "n__"},
        "n__",
    ),
    "SelectAndScatterTest": (
        xy_of("f32[2,4,4]", "f32[2,2,2]")
        + ZERO
        + f"r = select-and-scatter(x, y, zero), {POOL}, select=at_least, scatter=add",
        {"x": "n__", "y": "n__"},
        "n__",
    ),
    "ConcateTest": (
        xy_of("f32[5,7]", "f32[5,8]") + "r = concatenate(x, y), dimensions={1}",
        {"x": "n_", "y": "n_"},
        "n_",
    ),
    "SliceTest": (GRID + "r = slice(x), slice={[0:5], [0:7]}", {"x": "_n"}, "_n"),
    "DynamicSliceTest": (
        GRID + "r = dynamic-slice(x, m, k), dynamic_slice_sizes={5,1}",
        {"x": "n_"},
        "n_",
    ),
    "DynamicSliceSingleElementTest": (
        GRID + "r = dynamic-slice(x, m, k), dynamic_slice_sizes={1,1}",
        {"x": "n_"},
        "__",
    ),
    "SortTest": (GRID + "r = sort(x), dimensions={1}, to_apply=at_least", {"x": "n_"}, "n_"),
    "MultiValueSortTest": (
        GRID + "r = sort(x, x), dimensions={1}, to_apply=by_first",
        {"x": "n_"},
        "n_ n_",
    ),
    "DynamicReshapeOp": (
        x_of("f32[9]") + "a = s32[] constant(6) b = s32[] constant(3)"
        " y = f32[<=9] set-dimension-size(x, a), dimensions={0}"
        " r = f32[3,<=3] dynamic-reshape(y, b, n)",
        {},
        "_n",
    ),
    "ReshapeOpWithMultipleDynamicDimensions": (
        x_of("f32[9,2]") + "a = s32[] constant(6) b = s32[] constant(1)"
        " y = f32[<=9,2] set-dimension-size(x, a), dimensions={0}"
        " z = f32[<=9,<=2] set-dimension-size(y, b), dimensions={1} r = f32[<=9,1,<=2] reshape(z)",
        {},
        "a_b",
    ),
    "merged and split again": (
        GRID + "y = f32[35] reshape(x) r = f32[7,5] reshape(y), inferred_dimension=1",
        {"x": "n_"},
        "_n",
    ),
    "a mark that has moved": (
        x_of("f32[4,3,3]") + "y = set-dimension-size(x, n), dimensions={0}"
        " z = set-dimension-size(y, m), dimensions={1} r = f32[<=4,3,<=3] reshape(z)",
        {},
        "n_m",
    ),
    "a window that keeps the size": (
        GRID + ZERO + "r = reduce-window(x, zero), window={size=3x1 pad=1_1x0_0}, to_apply=add",
        {"x": "n_"},
        "n_",
    ),
    "a batch from the right of a dot": (
        xy_of("f32[4,3]", "f32[4,3]") + "r = dot(x, y), lhs_batch_dims={0}, rhs_batch_dims={0}",
        {"y": "nm"},
        "n_m",
    ),
    "a slice of one, and a longer one": (
        GRID + "r = slice(x), slice={[2:3], [1:4]}",
        {"x": "nm"},
        "_?",
    ),
    "batch norm": (
        xy_of("f32[5,7]", "f32[7]")
        + "r = batch-norm-training(x, y, y), epsilon=1, feature_index=1",
        {"x": "nm"},
        "nm m m",
    ),
    "a batch of transforms": (
        x_of("f32[5,8]") + "r = fft(x), fft_type=RFFT, fft_length={8}",
        {"x": "n_"},
        "n_",
    ),
    "narrower bits": (GRID + "r = u8[5,7,4] bitcast-convert(x)", {"x": "nm"}, "nm_"),
    "a marker": (
        GRID + 'r = f32[5,7] custom-call(x), custom_call_target="Sharding"',
        {"x": "n_"},
        "n_",
    ),
}


@pytest.mark.parametrize(("text", "bindings", "expected"), CASES.values(), ids=CASES)
def test_sizes(text, bindings, expected):
    module = bound_module(text, **bindings)
    assert spelled(infer_dynamic_dimensions(module), named(module, "r")) == expected
    module.verify()


def test_a_bound_parameter():  # ParamTest
    module = bound_module(CUBE, x="_n_")
    dimensions = infer_dynamic_dimensions(module)
    assert dimensions.size(named(module, "x"), 1) is named(module, "n")
    assert dimensions.size(named(module, "x"), 0) is None
    with pytest.raises(hlo.HloError, match=r"s32\[\] has no dimension 0"):
        dimensions.size(named(module, "n"), 0)


def test_a_size_in_the_same_tuple():  # ParamTestTuple, GetTupleElement
    module = entry_module("p = (f32[1,2,2], s32[]) parameter(0) x = get-tuple-element(p), index=0")
    bind_dynamic_size(module, parameter=0, index=[0], dimension=1, size_parameter=0, size_index=[1])
    dimensions, p = infer_dynamic_dimensions(module), named(module, "p")
    size = dimensions.size(p, 1, [0])
    assert isinstance(size.owner, ops.GetTupleElementOp)
    assert (size.owner.operand, size.owner.index) == (p, 1)
    assert dimensions.size(named(module, "x"), 1) is size
    assert dimensions.size(p, 0, [0]) is None


def test_a_bounded_parameter_is_measured():
    module = entry_module("x = f32[3,<=4] parameter(0) r = negate(x)")
    size = infer_dynamic_dimensions(module).size(named(module, "r"), 1).owner
    assert isinstance(size, ops.GetDimensionSizeOp)
    assert (size.operand, size.dimensions) == (named(module, "x"), (1,))


BLOCK = "f32[2,4,4]"
TWO, THREE = f"({BLOCK}, {BLOCK})", f"({BLOCK}, {BLOCK}, {BLOCK})"


def adding(name, shape, first, results):
    return f"""{name} {{ p = {shape} parameter(0)
        a = get-tuple-element(p), index={first} b = get-tuple-element(p), index={first + 1}
        {name}.sum = add(a, b) ROOT t = tuple({", ".join([f"{name}.sum"] * results)}) }}"""


def test_a_loop_carries_sizes():  # WhileTest
    never = f"never {{ p = {TWO} parameter(0) ROOT no = pred[] constant(false) }}"
    text = f"x = {TWO} parameter(3) r = while(x), condition=never, body=step"
    module = bound_module(text, never + adding("step", TWO, 0, 2), x=["n", "n"])
    dimensions = infer_dynamic_dimensions(module)
    module.verify()
    assert len(shape_of(named(module, "r")).elements) == 4
    assert spelled(dimensions, named(module, "step.sum")) == "?__"
    assert spelled(dimensions, hlo.root(hlo.entry(module))) == "?__ ?__"


def test_a_conditional_carries_sizes():  # ConditionalInputTest
    text = f"""x = {TWO} parameter(3) y = {THREE} parameter(4) c = pred[] parameter(5)
        r = conditional(c, x, y), true_computation=yes, false_computation=no"""
    called = adding("yes", TWO, 0, 1) + adding("no", THREE, 1, 1)
    module = bound_module(text, called, x=["n", "n"], y=["_", "n", "n"])
    dimensions = infer_dynamic_dimensions(module)
    module.verify()
    assert shape_of(named(module, "r")).elements[1:] == (hlo.Shape("s32"),)
    assert spelled(dimensions, named(module, "yes.sum")) == "?__"
    assert spelled(dimensions, named(module, "no.sum")) == "?__"
    assert dimensions.size(named(module, "r"), 0, [0]) is not None


def test_a_size_that_only_passes_through_a_call_stays_the_same_value():
    called = "twice { p = f32[5,7] parameter(0) ROOT r = add(p, p) }"
    text = """y = f32[5,7] parameter(4) z = f32[5,7] parameter(5) a = call(x), to_apply=twice
        b = call(y), to_apply=twice c = call(z), to_apply=twice
        d = f32[5,7] fusion(a), kind=kLoop, calls=twice r = tuple(a, b, c, d)"""
    module = bound_module(GRID + text, called, x="n_", y="mk")
    assert spelled(infer_dynamic_dimensions(module), named(module, "r")) == "n_ mk __ n_"
    module.verify()


@pytest.fixture
def own_handlers():
    yield
    custom_calls.HANDLERS.clear()


@pytest.mark.usefixtures("own_handlers")
def test_a_handler_for_a_custom_call():  # InfersCustomOp
    text = GRID + 'r = (f32[10], f32[1,1]) custom-call(x), custom_call_target="Double"'
    module, seen = bound_module(text, x="n_"), []

    def handler(op, b, x):
        seen.append((op.result, x))
        return [b.add(x[0], x[0], name="t")], None

    register_custom_call_sizes("Double", handler)
    assert spelled(infer_dynamic_dimensions(module), named(module, "r")) == "t __"
    assert seen == [(named(module, "r"), (named(module, "n"), None))]


@pytest.mark.usefixtures("own_handlers")
def test_the_padder_gives_a_handled_custom_call_zeros_as_padding():
    module = entry_module("""x = f32[<=4] parameter(0)
        ones_in_padding = f32[<=4] exponential(x)
        r = f32[<=4] custom-call(ones_in_padding), custom_call_target="test.normalize" """)
    hlo.register_custom_call("test.normalize", lambda op, x: x / x.sum())
    register_custom_call_sizes("test.normalize", lambda op, b, x: x)
    after_passes(module, "dynamic_padder", np.float32([1, 3]))


@pytest.mark.usefixtures("own_handlers")
@pytest.mark.parametrize("sizes", [[None], [None, 3], "n"])
def test_a_handler_must_give_sizes_that_fit(sizes):
    module = bound_module(GRID + 'r = f32[5,7] custom-call(x), custom_call_target="F"', x="n_")
    register_custom_call_sizes("F", lambda op, b, x: sizes)
    with pytest.raises(hlo.HloError, match=r"%r \(custom-call\): its handler must give"):
        infer_dynamic_dimensions(module)


REFUSED = {
    'r = f32[5,7] custom-call(x), custom_call_target="F"': "register_custom_call_sizes",
    'r = f32[<=3] custom-call(), custom_call_target="F"': "register_custom_call_sizes",
    "r = f32[7,5] reshape(x)": "mark one with <=",
    "r = f32[<=7,<=5] reshape(x)": "mark one with <=",
    "r = fft(x), fft_type=RFFT, fft_length={5,7}": "outside the batch",
    "r = outfeed(x, after-all())": "cannot be followed",
    "r = f32[?] broadcast(zero), dimensions={}": "needs a bound",
}


@pytest.mark.parametrize(("text", "cause"), REFUSED.items())
def test_what_cannot_be_followed_is_named_and_leaves_the_module_alone(text, cause):
    called = "grow { p = f32[5,7] parameter(0) ROOT r = concatenate(p, p), dimensions={0} }"
    before = """y = call(x), to_apply=grow c = pred[] constant(true)
        z = conditional(c, x, x), true_computation=grow, false_computation=grow """
    module = bound_module(GRID + ZERO + before + text, called, x="n_")
    written = hlo.to_mlir(module)
    with pytest.raises(hlo.HloError, match=rf"%r \(.*{cause}"):
        infer_dynamic_dimensions(module)
    assert hlo.to_mlir(module) == written


def test_bindings_survive_both_text_forms():
    module = entry_module("p = (s32[], (f32[3,4])) parameter(0) n = s32[] parameter(1)")
    inner = "bind-dynamic-size{parameter=0 index=1,0 dimension=1 size_parameter=0 size_index=0}"
    assert hlo.run_passes(module, inner)
    assert not hlo.run_passes(module, inner)
    assert bind_dynamic_size(module, parameter=0, index=(1, 0), dimension=0, size_parameter=1)
    expected = [(0, (1, 0), 0, 1, ()), (0, (1, 0), 1, 0, (0,))]
    for text in (hlo.to_hlo_text(module), hlo.to_mlir(module)):
        assert bindings_of(hlo.entry(hlo.parse(text))) == expected


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"parameter": 9}, "no parameter 9"),
        ({"dimension": 2}, r"f32\[5,7\] has no dimension 2"),
        ({"index": [0]}, "has no element 0"),
        ({"size_parameter": 3}, r"a size must be s32\[\], not f32\[5,7\]"),
    ],
)
def test_a_binding_must_fit_the_parameters(wrong, cause):
    options = {"parameter": 3, "dimension": 0, "size_parameter": 0} | wrong
    with pytest.raises(hlo.HloError, match=cause):
        bind_dynamic_size(bound_module(GRID), **options)


def test_a_malformed_binding_in_the_text():
    module = entry_module(
        'x = f32[2] parameter(0), frontend_attributes={dynamic_size_bindings="x"}'
    )
    with pytest.raises(hlo.HloError, match="parameter 0 has the binding 'x': expected one such as"):
        hlo.evaluate(module, np.zeros(2, np.float32))


def test_the_pass_reports_truthfully():
    module = bound_module(GRID + "r = negate(x)", x="n_")
    assert hlo.run_passes(module, "dynamic-dimension-inference")
    assert not hlo.run_passes(module, "dynamic-dimension-inference")
    assert not hlo.run_passes(bound_module(GRID + "r = negate(x)"), "dynamic-dimension-inference")
    x = np.ones((5, 7), np.float32)
    assert_same(hlo.evaluate(module, 2, 0, 0, x), -x[:2])
