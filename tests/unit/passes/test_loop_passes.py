import re

import pytest
from folders import FILECHECK
from hypothesis import given, settings
from hypothesis import strategies as st
from random_loops import random_loop_module
from support import after_passes, assert_same, entry_module, native, opcodes

import hlo_dialect as hlo
from hlo_dialect.interpreters.random_inputs import random_arguments
from hlo_dialect.passes.editing.pattern_driver import apply_patterns
from hlo_dialect.passes.loops.loop_unroller import LoopUnroller
from hlo_dialect.passes.loops.while_to_for import can_transform_while_to_for
from hlo_dialect.structure import clone_module
from hlo_dialect.xdsl_private import nested_ops

SIMPLIFY, HOIST = "simplify-while-loops", "while-loop-invariant-code-motion"
ANNOTATE, UNROLL = "while-loop-trip-count-annotator", "while_loop_unroller"
LIT_FILES = {
    "loop_simplifier": SIMPLIFY,
    "loop_invariant_motion": HOIST,
    "loop_unroller": UNROLL,
    "trip_count_annotator": ANNOTATE,
    "while_to_for": "while-to-for",
    "copy_insertion": "copy-insertion",
}
# These never end, talk to the outside, or have lost their constants.
CANNOT_RUN = re.compile(r"endless|invalid_increment|outfeed|send\(|custom-call|\{\.\.\.\}")


def lit_cases():
    for stem, pipeline in LIT_FILES.items():
        path = next(FILECHECK.glob(f"passes/*/{stem}.hlo"))
        for text in path.read_text(encoding="utf-8").split("// -----"):
            name = re.search(r"^HloModule (\w+)", text, re.MULTILINE)[1]
            if not CANNOT_RUN.search(text):
                yield pytest.param(text, pipeline, id=f"{stem}-{name}")


@pytest.mark.parametrize(("text", "pipeline"), list(lit_cases()))
def test_the_lit_modules_compute_the_same(text, pipeline):
    rewritten = after_passes(hlo.parse(text), pipeline)
    assert not hlo.run_passes(rewritten, pipeline)


PIPELINES = [
    [SIMPLIFY, HOIST],
    [UNROLL],
    ["while-to-for", HOIST, SIMPLIFY, UNROLL],
    ["fusion", ANNOTATE, HOIST, SIMPLIFY],
    ["copy-insertion", "while-to-for", SIMPLIFY, HOIST],
]


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from(PIPELINES))
def test_random_loops_keep_their_results_and_their_notes_true(seed, pipeline):
    module, arguments = random_loop_module(seed)
    expected = hlo.evaluate(module, *arguments)
    for name in pipeline:
        before = hlo.to_mlir(module)
        assert hlo.run_passes(module, name) == (hlo.to_mlir(module) != before)
        hlo.verify(module)
        assert name == "fusion" or not hlo.run_passes(module, name)
        for op in nested_ops(module):
            if isinstance(op, hlo.ops.ForOp):
                assert can_transform_while_to_for(op) == (op.start, op.limit, op.step)
    assert_same(hlo.evaluate(module, *arguments), expected)


@settings(max_examples=8)
@given(st.integers(0, 2**32))
def test_the_native_engine_runs_for_loops(seed):
    module, arguments = random_loop_module(seed)
    rewritten = clone_module(module)
    hlo.run_passes(rewritten, "while-to-for")
    assert_same(native(rewritten, *arguments), hlo.evaluate(module, *arguments))


def counted(name, trips, work):
    """The computations of a loop whose state is (something unused, x, counter)."""
    head = """s = (f32[], f32[], s32[]) parameter(0)
        unused = f32[] get-tuple-element(s), index=0
        x = f32[] get-tuple-element(s), index=1
        i = s32[] get-tuple-element(s), index=2"""
    return f"""{name}_test {{ {head}
        ROOT r = pred[] compare(i, s32[] constant({trips})), direction=LT }}
    {name} {{ {head}
        {work}
        ROOT r = (f32[], f32[], s32[]) tuple(unused, y, add(i, s32[] constant(1))) }}"""


def running(name, attributes=""):
    return f"""init = (f32[], f32[], s32[]) tuple(x, x, s32[] constant(0))
        loop = (f32[], f32[], s32[]) while(init), condition={name}_test, body={name}{attributes}
        y = f32[] get-tuple-element(loop), index=1"""


SINE = counted("inner", 4, "y = f32[] sine(x)")


def nest():
    outer = counted("outer", 3, running("inner"))
    return entry_module(f"x = f32[] parameter(0) {running('outer')}", SINE + outer)


@pytest.mark.parametrize("pipeline", [SIMPLIFY, f"while-to-for,{SIMPLIFY}"])
def test_notes_follow_the_counter_when_it_moves(pipeline):
    notes = '"known_trip_count":{"n":"9"},"known_induction_variable":{"tuple_index":"2"}'
    config = f', backend_config={{{notes},"dynamic_variable_tuple_indices":["2"],"mine":1}}'
    module = entry_module(f"x = f32[] parameter(0) {running('inner', config)}", SINE)
    text = hlo.to_hlo_text(after_passes(module, pipeline))
    for note in ('"known_trip_count":{"n":"4"}', '{"tuple_index":"1"}', '"mine":1'):
        assert note in text
    assert "dynamic_variable" not in text


@pytest.mark.parametrize(("budget", "sines", "loops"), [(1000, 12, 0), (30, 4, 1), (10, 1, 2)])
def test_the_budget_bounds_a_whole_nest(budget, sines, loops):
    found = opcodes(after_passes(nest(), f"{UNROLL}{{max_instructions={budget}}}"))
    assert (found.count("sine"), found.count("while")) == (sines, loops)


def test_the_unroller_can_be_applied_to_chosen_loops():
    @hlo.rule(hlo.ops.LoopOp)
    def outermost(op, b):
        return LoopUnroller().unroll(op, b) if op.result.name_hint == "chosen" else None

    module = nest()
    expected = hlo.evaluate(module, *(arguments := random_arguments(module)))
    hlo.root(hlo.entry(module)).owner.operand.name_hint = "chosen"
    assert apply_patterns(module, [outermost])
    assert opcodes(module).count("while") == 3
    assert_same(hlo.evaluate(module, *arguments), expected)


def test_an_invariant_leaves_a_whole_nest():
    inner = counted("inner", 4, "y = f32[] add(x, sine(unused))")
    outer = counted("outer", 3, running("inner").replace("tuple(x, x", "tuple(unused, x"))
    module = entry_module(f"x = f32[] parameter(0) {running('outer')}", inner + outer)
    rewritten = after_passes(module, HOIST)
    (sine,) = (op for op in nested_ops(rewritten) if isinstance(op, hlo.ops.SineOp))
    assert sine.parent is hlo.entry(rewritten)


@pytest.mark.parametrize("pipeline", LIT_FILES.values())
def test_other_dialects_are_left_alone(pipeline):
    text = hlo.to_mlir(entry_module(f"x = f32[] parameter(0) {running('inner')}", SINE))
    text = text.replace(") -> tensor<f32> {", ") -> (tensor<f32>, i32) {", 1).replace(
        "func.return %y : tensor<f32>",
        """%n = arith.constant 3 : i32
        %m = arith.addi %n, %n : i32
        func.return %y, %m : tensor<f32>, i32""",
    )
    module = hlo.parse(text)
    expected = hlo.evaluate(module, 0.5)
    hlo.run_passes(module, pipeline)
    module.verify()
    assert "arith.addi" in hlo.to_mlir(module)
    assert hlo.evaluate(module, 0.5) == expected


def test_dynamic_state_keeps_its_size():
    state = "(s32[], f32[<=4], f32[<=4], f32[<=4])"
    head = f"s = {state} parameter(0) i = s32[] get-tuple-element(s), index=0"
    module = entry_module(
        f"""x = f32[4] parameter(0)
        short = f32[<=4] set-dimension-size(x, s32[] constant(3)), dimensions={{0}}
        init = {state} tuple(s32[] constant(0), short, short, short)
        loop = {state} while(init), condition=c, body=b
        ROOT r = f32[<=4] get-tuple-element(loop), index=1""",
        f"""c {{ {head} ROOT r = pred[] compare(i, s32[] constant(3)), direction=LT }}
        b {{ {head}
            x = f32[<=4] get-tuple-element(s), index=1
            y = f32[<=4] get-tuple-element(s), index=2
            ROOT r = {state} tuple(add(i, s32[] constant(1)), add(x, sine(y)), y, x) }}""",
    )
    for pipeline in (f"{HOIST},{SIMPLIFY}", UNROLL, "copy-insertion,while-to-for"):
        assert hlo.to_mlir(after_passes(module, pipeline)) != hlo.to_mlir(module)


@pytest.mark.parametrize("is_optimised", [False, True])
def test_jax_loops_become_for_loops(is_optimised):
    jax = pytest.importorskip("jax")

    def program(x):
        y = jax.lax.fori_loop(3, 40, lambda i, v: jax.numpy.sin(v) + i, x)
        return jax.lax.scan(lambda h, row: (h * row, h), y[0], x, reverse=True)

    lowered = jax.jit(program).lower(jax.numpy.ones((8, 4)))
    module = hlo.parse(lowered.compile().as_text() if is_optimised else lowered.as_text("hlo"))
    found = opcodes(after_passes(module, "while-to-for"))
    assert (found.count("for"), found.count("while")) == (2, 0)
