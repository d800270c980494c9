"""The two text forms: what they keep, what they forgive, and what they refuse."""

import gzip
import io
import random
import re
import warnings

import numpy as np
import pytest
from folders import FILECHECK, STORED
from hypothesis import given
from hypothesis import strategies as st
from jaxlib import _hlo
from support import entry_module, opcodes
from xdsl.printer import Printer
from xla_versions import IS_NEW_XLA

import hlo_dialect as hlo
from hlo_dialect.ops.base import OPS_BY_OPCODE
from hlo_dialect.spelling import OURS_ALONE
from hlo_dialect.tools.commands import opt
from hlo_dialect.values.element_types import ARRAY_TYPES, PRED
from hlo_dialect.values.literals import Literal
from hlo_dialect.values.shapes import UNBOUNDED, Bounded, Shape

INPUTS = FILECHECK / "hlo_dialect/Inputs"
ALL_SAMPLES = {path.stem: path.read_text() for path in sorted(INPUTS.glob("*.hlo"))}
# Each XLA lacks some opcodes of the other.
UNREADABLE = "older_opcodes" if IS_NEW_XLA else "newer_opcodes"
SAMPLES = {name: text for name, text in ALL_SAMPLES.items() if name != UNREADABLE}
each_sample = pytest.mark.parametrize("text", SAMPLES.values(), ids=SAMPLES)


def as_xla_prints(text):
    options = _hlo.HloPrintOptions()
    options.print_large_constants = True
    return _hlo.hlo_module_from_text(text).to_string(options)


def lines_in_xla(text):
    """Free of the order of computations and of parameters."""
    return sorted(as_xla_prints(text).splitlines())


def generic_mlir(module):
    Printer(stream := io.StringIO(), print_generic_format=True).print_op(module)
    return stream.getvalue()


def through(write, module):
    return hlo.to_hlo_text(hlo.parse(write(module)))


@each_sample
@pytest.mark.parametrize("write", [hlo.to_hlo_text, hlo.to_mlir, generic_mlir, str])
def test_xla_reads_back_what_it_wrote(text, write):
    printed = as_xla_prints(text)
    assert lines_in_xla(through(write, hlo.parse(printed))) == lines_in_xla(printed)


def test_there_is_an_op_for_every_opcode():
    ours = OPS_BY_OPCODE.keys() - OURS_ALONE
    assert {opcode for text in ALL_SAMPLES.values() for opcode in opcodes(hlo.parse(text))} == ours


@pytest.mark.parametrize("stored", sorted(STORED.glob("*.mlir")), ids=lambda p: p.name)
def test_stored_mlir_still_opens_whole(stored):
    """These files were written by a release. Never regenerate them; add new ones."""
    expected = hlo.to_hlo_text(hlo.parse(stored.with_suffix(".hlo").read_text()))
    assert hlo.to_hlo_text(hlo.parse(stored.read_text())) == expected


CLEAN = """HloModule module_main
ENTRY %main (x: f32[2]) -> f32[2] {
  %x = f32[2]{0} parameter(0)
  ROOT %y = f32[2]{0} add(%x, %x), metadata={op_name="a // b"}
}
"""
LOG = "I0102 03:04:05.678901   42 dump.cc:12] "
AS_SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "byte order mark": "\ufeff" + CLEAN,
    "tabs": CLEAN.replace("  ", "\t").replace(" = ", "\t=\t"),
    "comments": "// one\n/* two\n */" + CLEAN.replace("(%x, ", "(%x, /*index=1*/ // three\n"),
    "no header": CLEAN.partition("\n")[2],
    "no percent": CLEAN.replace("%", ""),
    "several lines": CLEAN.replace(" add(%x, ", "\n add(\n%x,\n").replace(", meta", "\n,\nmeta"),
    "stale signature": CLEAN.replace("(x: f32[2]) -> f32[2]", "(old: ()) -> (s32[], f32[7])"),
    "stale layout": CLEAN.replace(
        "main\n", "main, entry_computation_layout={(f32[7]{0})->f32[7]{0}}\n"
    ),
    "operand shapes": CLEAN.replace("(%x, %x)", "(f32[2]{0} %x, f32[2] %x)"),
    "no shape": CLEAN.replace("f32[2]{0} add", "add"),
    "log lines": f"*** Begin module_0001.txt ***\n{CLEAN}*** End module_0001 ***\n",
    "log prefixes": "".join(
        LOG + line for line in f"*** Begin m ***\n{CLEAN}*** End m ***\n".splitlines(True)
    ),
    "fence": f"It fails here:\n```hlo\n{CLEAN}```\nAny idea?",
    "only instructions": 'ROOT y = f32[2] add(f32[2] x, f32[2] x), metadata={op_name="a // b"}',
}


@pytest.mark.parametrize("text", AS_SAVED.values(), ids=AS_SAVED)
def test_text_as_people_save_it(text):
    assert hlo.to_hlo_text(hlo.parse(text)) == hlo.to_hlo_text(hlo.parse(CLEAN))


def test_a_gzipped_file(tmp_path, capsys):
    (tmp_path / "m.hlo.gz").write_bytes(gzip.compress(CLEAN.encode("utf-8-sig")))
    assert opt.main([str(tmp_path / "m.hlo.gz")]) == 0
    assert capsys.readouterr().out == hlo.to_hlo_text(hlo.parse(CLEAN))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.hlo", b"", "m.hlo:1:1: error: the input is empty"),
        ("m.hlo", CLEAN.encode("utf-16"), "not UTF-8"),
        (
            "m.hlo",
            CLEAN.replace("a //", "\xe9").encode("latin-1"),
            "m.hlo:4:55: error: the file is not UTF-8",
        ),
        ("m.hlo", CLEAN[:-2].encode(), "m.hlo:4:63: error: expected an instruction or '}'"),
        ("m.hlo.gz", gzip.compress(CLEAN.encode())[:-9], "cannot read"),
    ],
)
def test_a_bad_file_leaves_the_output_as_it_was(tmp_path, capsys, name, content, message):
    (tmp_path / name).write_bytes(content)
    (output := tmp_path / "out.hlo").write_text("precious")
    assert opt.main([str(tmp_path / name), "-o", str(output)]) == 1
    assert message in capsys.readouterr().err
    assert output.read_text() == "precious"
    assert len(list(tmp_path.iterdir())) == 2


def test_a_long_line_is_clipped_around_the_column():
    with pytest.raises(hlo.HloError) as caught:
        entry_module(f"x = f32[] parameter(0) ROOT t = tuple({'x, ' * 500} oops {', x' * 500})")
    _, line, caret = str(caught.value).splitlines()
    assert len(line) < 120
    assert line[len(caret) - 1 :].startswith("oops")


def test_a_constant_without_braces_is_read_as_xla_does_with_a_warning():
    with pytest.warns(hlo.HloWarning, match="only the first element"):
        module = entry_module("ROOT c = f32[3] constant(5)")
    assert hlo.evaluate(module).tolist() == [5, 0, 0]


def test_regions_that_diverge_are_renamed():
    module = hlo.parse(SAMPLES["annotations"])
    reduce = next(op for op in hlo.entry(module).ops if isinstance(op, hlo.ops.ReduceOp))
    hlo.set_attribute(hlo.root(reduce.to_apply.block), "metadata", {"op_name": "changed"})
    assert re.findall(r"to_apply=%([\w.]+)", hlo.to_hlo_text(module)) == ["sum", "sum.1"]


@pytest.mark.parametrize("name", ["token", "f32", "tuple", "nan", "__private", "__xla_own"])
def test_names_that_xla_keeps_to_itself_are_written_so_that_it_reads_them(name):
    module = hlo.build_module(name, ["f32[]"], lambda b, x: b.negate(x, name=name))
    text = hlo.to_hlo_text(module)
    assert re.search(rf"ROOT %\w*{name}", as_xla_prints(text))
    assert hlo.parse(text).sym_name.data == name


def test_a_parameter_may_wait_for_an_instruction():
    module = entry_module("""c = f32[] constant(1)
        p = f32[] parameter(0), control-predecessors={c}
        ROOT r = f32[] negate(p)""")
    assert "parameter(0), control-predecessors={%c}" in as_xla_prints(through(hlo.to_mlir, module))


def nested_loops(depth, copies):
    lines = ["c0 { ROOT p = pred[] parameter(0) }"]
    for level in range(1, depth + 1):
        calls = f"condition=c{level - 1}, body=c{(level - 1) * (copies > 1)}"
        lines.append(f"c{level} {{ p = pred[] parameter(0) ROOT w = pred[] while(p), {calls} }}")
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (nested_loops(65, 1), "limit of 64"),
        (nested_loops(40, 2), "limit of 5,000,000"),
        ("ROOT p = " + "(" * 5000, "limit of 64"),
        ("ROOT p = " + "negate(" * 5000, "limit of 64"),
        ("ROOT p = f32[] parameter(0), sharding=" + "{" * 5000 + "}" * 5000, "limit of 64"),
        ("ROOT p = f32[9999999999,9999999999] parameter(0)", r"2\*\*63"),
        ("func.func @f(%a: " + "tuple<" * 5000, "limit of 64"),
        ("builtin.module {" * 5000, "limit of 64"),
    ],
    ids=lambda value: value[:12],
)
def test_limits_are_named(text, limit):
    with pytest.raises(hlo.HloError, match=limit):
        hlo.parse(text)


def test_the_deepest_nesting_works_throughout():
    module = hlo.parse(hlo.to_mlir(hlo.parse(nested_loops(64, 1))))
    assert hlo.to_hlo_text(module).count("while(") == 64
    assert not hlo.evaluate(module, False)
    assert not hlo.compile(module)(False)


def test_nothing_recurses_on_a_long_chain():
    chain = "\n".join(f"v{n + 1} = s32[] add(v{n}, v0)" for n in range(3000))
    module = hlo.parse(hlo.to_hlo_text(entry_module(f"v0 = s32[] parameter(0)\n{chain}")))
    assert hlo.evaluate(module, 1) == hlo.compile(module)(1) == 3001


elements = st.sampled_from(list(ARRAY_TYPES.values()))
dimensions = st.integers(0, 5) | st.integers(0, 5).map(Bounded) | st.just(UNBOUNDED)
arrays = st.builds(Shape, elements, st.lists(dimensions, max_size=4))
shapes = st.recursive(
    arrays | st.just(Shape("token")), lambda inner: st.lists(inner, max_size=3).map(Shape.tuple_of)
)


@given(shapes, st.randoms(use_true_random=False))
def test_shapes_and_layouts_survive(shape, pick):
    def with_layout(found):
        rank = found[1].count(",") + bool(found[1])
        order = ",".join(map(str, pick.sample(range(rank), rank)))
        details = pick.choice(["", ":T(8,128)(2,1)", ":E(4)S(1)"]) if found[1] else ""
        return f"{found[0]}{{{order}{details}}}" if rank else found[0]

    spelled = re.sub(r"\[(.*?)\]", with_layout, str(shape))
    module = entry_module(f"ROOT p = {spelled} parameter(0)")
    assert hlo.shape_of(hlo.root(hlo.entry(module))) == shape
    assert f"ROOT %p = {spelled} parameter(0)" in through(hlo.to_mlir, module)


@given(elements, st.lists(st.integers(0, 3), max_size=3), st.data())
def test_every_bit_of_a_literal_survives(element, dims, data):
    shape, width = Shape(element, dims), element.component.bits
    count = shape.size * (2 if element.is_complex else 1)
    high = st.integers(0, 7).map(lambda low: ((1 << width) - 1) >> low << low >> 1)
    bits = data.draw(
        st.lists(st.integers(0, (1 << width) - 1) | high, min_size=count, max_size=count)
    )
    literal = Literal(shape, np.array(bits, f"u{element.component.itemsize}").tobytes())
    module = hlo.build_module("m", [], lambda b: b.constant(literal))
    texts = [hlo.to_hlo_text(module), hlo.to_mlir(module)]
    if element is PRED or element.name in ("s32", "u64", "bf16", "f16", "f32", "f64"):
        texts.append(as_xla_prints(texts[0]))
    for text in texts:
        assert hlo.root(hlo.entry(hlo.parse(text))).owner.literal == literal


def test_xla_reads_the_largest_complex_number():
    largest = np.complex64(complex(*[np.finfo(np.float32).max] * 2))
    module = hlo.build_module("m", [], lambda b: b.constant(largest))
    assert hlo.evaluate(hlo.parse(as_xla_prints(hlo.to_hlo_text(module)))) == largest


FRAGMENTS = [
    *'{}()[],="%-<>:#@?\n\\',
    "ROOT",
    "0",
    "-1",
    "99999999999999999999",
    "f32[]",
    "token[]",
    "x",
    "\x00",
    "é",
    "/*",
]
MUTABLE = [*SAMPLES.values(), *(hlo.to_mlir(hlo.parse(text)) for text in SAMPLES.values())]


def mutated(text, pick):
    tokens = re.findall(r"[\w.]+|\s+|.", text)
    for _ in range(pick.choice([1, 1, 2, 4])):
        at = pick.randrange(len(tokens))
        alike = [
            token for token in pick.sample(tokens, 20) if token.isdigit() == tokens[at].isdigit()
        ]
        tokens[at : at + pick.choice([0, 1, 1, 1, 3])] = pick.choice(
            [[], [pick.choice(FRAGMENTS)], alike[:1], alike[:1]]
        )
    return "".join(tokens[: pick.randrange(len(tokens))] if pick.random() < 0.05 else tokens)


def read_and_write(text):
    """Gives whether the text was accepted. Anything but an `HloError` escapes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hlo.HloWarning)
        try:
            module = hlo.parse(text, verify=False)
            hlo.to_mlir(module)
            hlo.to_hlo_text(module)
            hlo.verify(module)
        except hlo.HloError:
            return False
    return True


def test_a_mutated_module_is_read_or_refused():
    picks = map(random.Random, range(150))
    accepted = {read_and_write(mutated(pick.choice(MUTABLE), pick)) for pick in picks}
    assert accepted == {True, False}
