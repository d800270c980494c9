"""Modules as people have them: in logs, several to a file, abridged, or years old."""

import re

import numpy as np
import pytest
from support import both_engines, opcodes

import hlo_dialect as hlo
from hlo_dialect.tools.commands import opt, run


def module_text(name, opcode="negate"):
    return f"""HloModule {name}, entry_computation_layout={{(f32[2]{{0}})->f32[2]{{0}}}}

%twice (y: f32[2]) -> f32[2] {{
  %y = f32[2]{{0}} parameter(0)
  ROOT %sum = f32[2]{{0}} add(%y, %y)
}}

ENTRY %main (x: f32[2]) -> f32[2] {{
  %x = f32[2]{{0}} parameter(0), metadata={{op_name="HloModule x"}}
  %t = f32[2]{{0}} call(%x), to_apply=%twice
  ROOT %r = f32[2]{{0}} {opcode}(%t)
}}
"""


FIRST, SECOND = module_text("first"), module_text("second", "abs")
PREFIXES = {
    "absl": "I0000 00:00:17000000{n:02}.123456 {n:7} dump.cc:12] ",
    "absl, with a date": "I1226 08:05:{n:02}.678901 140213{n} service.cc:145] ",
    "tensorflow": "2026-12-26 08:05:{n:02}.1: I external/xla/xla/service/dump.cc:507] ",
    "tensorflow, with a thread": "2026-12-26 08:05:{n:02}.1: I {n}77 xla/dump.cc:507] ",
    "python": "INFO:2026-12-26 08:05:{n:02},123:jax._src.compiler:{n}: ",
    "torchrun": "[rank0]:",
    "ray": "(Worker pid=4{n}, ip=10.0.0.7) ",
    "kubernetes": "2026-12-26T08:05:{n:02}.0Z stderr F ",
    "docker": "trainer-1  | ",
    "quotation": "> ",
    "pytest": "E   ",
}
BEFORE = "Loading /data/*.npz, it's \"quoted\nThe HloModule is (see {below}):\n"
AFTER = 'step 1: loss = 0.5 {"a": 1}\nDone (in 3 s.\nfiles: /tmp/*\n'


def with_prefix(text, prefix):
    lines = enumerate(text.split("\n"))
    return "".join((prefix.format(n=n) + line).rstrip() + "\n" for n, line in lines)


def canonical(text, **options):
    return hlo.to_hlo_text(hlo.parse(text, **options))


@pytest.mark.parametrize("prefix", PREFIXES.values(), ids=PREFIXES)
@pytest.mark.parametrize("write", [hlo.to_hlo_text, hlo.to_mlir])
def test_a_log(prefix, write):
    text = write(hlo.parse(FIRST))
    on_every_line = with_prefix(f"compiling\n{text}compiled", prefix)
    on_the_first = prefix.format(n=1) + "Module after passes: " + text
    for log in on_every_line, on_the_first:
        for ending in "\n", "\r\n":
            assert canonical((BEFORE + log + AFTER).replace("\n", ending)) == canonical(FIRST)


def test_a_log_without_the_heading():
    body = FIRST.partition("\n")[2]
    assert canonical("starting\n" + with_prefix(body, PREFIXES["absl"]) + AFTER) == canonical(body)


def test_a_line_amid_a_module_is_not_skipped_in_silence():
    lines = with_prefix(FIRST, PREFIXES["absl"]).split("\n")
    lines.insert(4, "W0000 00:00:1.0 9 other.cc:3] low on memory")
    with pytest.warns(hlo.HloWarning, match=r"skipping 1 .* line 5: W0000"):
        assert canonical("\n".join(lines)) == canonical(FIRST)


def test_an_error_keeps_its_place_in_the_log():
    log = "one\ntwo\n" + FIRST + with_prefix(SECOND.replace("abs(%t)", "abs(%u)"), "[rank0]: ")
    with pytest.raises(hlo.HloError, match=r"^run.log:25:36: error: %u is not defined"):
        hlo.parse(log, filename="run.log", module=2)


@pytest.mark.parametrize(
    "damaged",
    [
        FIRST.replace("  ROOT %r", "}\n  ROOT %r"),
        FIRST.replace("\nENTRY", "\nsome words\nENTRY"),
        FIRST.replace("ENTRY %main (x", "%main ((x"),
        FIRST.partition("\n")[2].replace("%y = f32[2]{0} parameter", "%y f32[2]{0} parameter"),
    ],
)
def test_a_damaged_module_is_not_taken_for_a_shorter_one(damaged):
    with pytest.raises(hlo.HloError):
        hlo.parse(damaged)


SAVED_GRAPHS = "".join(
    f"[ScheduleSyncTensorsGraph]\nTensorsGraphInfo:\n  <module> (train.py:12)\n\n## BEGIN_GRAPH\n"
    f"{text}\n\n## END_GRAPH\n\n#OUTPUT_SHARDING_BEGIN\n\nf32[3] {{replicated}}\n\n"
    for text in (FIRST, SECOND)
)


@pytest.mark.parametrize(
    "text", [SAVED_GRAPHS, FIRST + SECOND, f"Before:\n```\n{FIRST}```\nAfter:\n```hlo\n{SECOND}```"]
)
def test_several_modules(text, tmp_path, capsys):
    (path := tmp_path / "all.txt").write_text(text)
    assert opt.main([str(path)]) == 0
    both = capsys.readouterr().out
    assert both == f"{canonical(FIRST)}\n// -----\n\n{canonical(SECOND)}"
    assert canonical(both, module="second") == canonical(text, module=2) == canonical(SECOND)
    assert opt.main([str(path), "--module=2"]) == 0
    assert capsys.readouterr().out == canonical(SECOND)
    assert run.main([str(path)]) == opt.main([str(path), "--stage=html"]) == 1
    assert capsys.readouterr().err.count("2 modules; pick one with --module=") == 2
    assert run.main([str(path), "--module=first"]) == 0
    assert run.main([str(path), "--module=3"]) == 1
    assert "2  second  (line " in capsys.readouterr().err


PASTES = {
    "fusion(f32[4] %x), kind=kCustom, calls=%gone": "f32[4]",
    "call(f32[4] %x), to_apply=%gone": "f32[4]",
    "reduce(f32[4] %x, f32[] %z), dimensions={0}, to_apply=%gone": "f32[]",
    "sort(f32[4] %x), dimensions={0}, to_apply=%gone": "f32[4]",
    "while(f32[4] %x), condition=%gone, body=%gone": "f32[4]",
    "conditional(s32[] %i, f32[4] %x), branch_computations={%gone}": "f32[4]",
    "map(f32[4] %x), dimensions={0}, to_apply=%gone": "s32[4]",
}


@pytest.mark.parametrize("engine", ["native", "reference", "xla"])
@pytest.mark.parametrize(("call", "shape"), PASTES.items())
def test_a_missing_callee(call, shape, engine, tmp_path, capsys):
    (path := tmp_path / "paste.txt").write_text(f"%r = {shape} {call},\n")
    for stage in "hlo", "mlir", "dot", "cost":
        assert opt.main([str(path), f"--stage={stage}"]) == 0
        assert "warning: the computation gone is missing" in capsys.readouterr().err
    assert run.main([str(path), f"--engine={engine}"]) == 1
    assert 'the computation "gone" is missing from the text' in capsys.readouterr().err


def test_a_callee_below_its_caller_is_not_missing():
    head, callee, caller = FIRST.split("\n\n")
    with (
        pytest.warns(hlo.HloWarning),
        pytest.raises(hlo.HloError, match=r"4:37: error: the computation twice must be defined"),
    ):
        hlo.parse("\n".join([head, caller.strip(), callee]))


def test_commas_at_the_ends_of_lines():
    lines = [line + "," * line.startswith(("  ", "Hlo")) for line in FIRST.split("\n")]
    for text in "\n".join(lines), "\n".join(lines).replace("%", ""):
        assert canonical(text) == canonical(FIRST)


@both_engines
def test_the_syntax_of_2018(run):
    module = hlo.parse("""ENTRY %old (x: f32[2]) -> (f32[2], pred[2]) {
      %x = f32[2]{0} parameter(0)
      %zeros = f32[2]{0} constant(f32[2] {0, 0})
      %pair = (f32[1,2]{1,0}, s32[]) constant((f32[1,2], s32[]) ( f32[1,2]{1,0} { {1, 2} }, 3 ))
      %below = pred[2]{0} less-than(f32[2]{0} %x, f32[2]{0} %zeros)
      %same = pred[2]{0} greater-than-or-equal-to(%x, %x)
      %one = f32[] constant(1)
      %drawn = f32[] rng(%one, %one), distribution=RNG_UNIFORM
      ROOT %all = tuple(select(%below, %zeros, %x), %same, %drawn, %pair)
    }""")
    relu, same, drawn, (row, three) = run(module, np.float32([-1, 2]))
    assert (relu.tolist(), same.all(), drawn, row.tolist(), three) == ([0, 2], 1, 1, [[1, 2]], 3)
    assert opcodes(module).count("compare") == 2


@pytest.mark.parametrize("end", ["ENTRY %main (x: f3", "%x = f32[2]{0} para", "ENTRY %main"])
def test_a_module_that_is_cut_off_does_not_run_its_last_whole_computation(end):
    with pytest.raises(hlo.HloError):
        hlo.parse(FIRST[: FIRST.index(end) + len(end)])


def test_text_after_a_module_without_an_entry_is_not_skipped_in_silence():
    with pytest.warns(hlo.HloWarning, match="skipping the text from: and so on"):
        hlo.parse(FIRST.partition("ENTRY")[0] + "and so on")


def test_a_prefix_may_change_its_month():
    head, entry = FIRST.split("ENTRY")
    log = with_prefix(head, "Oct 31 23:59:59 box: ")
    same_host = log + with_prefix("ENTRY" + entry, "Nov  1 00:00:00 box: ")
    assert canonical(same_host) == canonical(FIRST)
    with pytest.raises(hlo.HloError, match="the entry, in line 9, lacks the log prefix"):
        hlo.parse(log + with_prefix("ENTRY" + entry, "Nov  1 00:00:00 other: "))


@pytest.mark.parametrize("prefix", ["10:00:01.{n:03} ", "INFO ", "{n} "])
def test_a_prefix_leaves_the_numbers_of_the_stack_frame_tables(prefix):
    text = FIRST.replace("\n\n", '\n\nFileNames\n1 "a.py"\n\n', 1)
    assert canonical(with_prefix(text, prefix)) == canonical(text)


@pytest.mark.parametrize(
    "text",
    [
        f"```\n{FIRST}```\nfrom\n```python\ny = f(x)\n```",
        FIRST + "loss = mean(x)\n",
        FIRST.replace("negate(%t)", "negate(%t) // as in HloModule other"),
        f"/*\n{SECOND}*/\n{FIRST}",
        FIRST.replace("{0} parameter", "{ 0 } parameter"),
    ],
)
def test_code_and_comments_beside_a_module_are_not_modules(text):
    assert canonical(text) == canonical(FIRST)


def test_a_module_in_a_recovery_table_is_part_of_its_heading():
    table = (
        ', origin_recovery_table={\n{"a"} : {"b"},\n  "\n'
        + re.sub(", metadata.*", "", SECOND)
        + '"\n}\n'
    )
    assert "HloModule second" in canonical(FIRST.replace("\n", table, 1))


@pytest.mark.parametrize("literal", ["{1, foo[3]2}", "s32[7] {1, 2}"])
def test_only_its_own_shape_may_precede_a_literal(literal):
    with pytest.raises(hlo.HloError):
        hlo.parse(f"c = f32[2] constant({literal})")


@pytest.mark.parametrize("heading", ["", "HloModule m\n\n"])
def test_a_computation_on_one_line_is_no_log_prefix(heading):
    text = "double {a=f32[] parameter(0) ROOT b=f32[] add(a,a)}\n"
    text += "ENTRY e{x=f32[] constant(4) ROOT y=f32[] call(x), to_apply=double}"
    assert hlo.evaluate(hlo.parse(heading + text)) == 8
