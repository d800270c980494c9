import pytest

import hlo_dialect as hlo
from hlo_dialect.analysis.source_locations import SourceLocation, source_location, source_stack
from hlo_dialect.passes.trimming.extraction import find_instruction

TABLES = r"""
FileNames
1 "train.py"
2 "mod\303\250le {1} StackFrames.py"

FunctionNames
1 "<module>"
2 "step"
3 "loss"

FileLocations
1 {file_name_id=1 function_name_id=1 line=7 end_line=7 column=16 end_column=53}
2 {file_name_id=1 function_name_id=2 line=52 end_line=52 column=23 end_column=67}
3 {file_name_id=2 function_name_id=3 line=49 end_line=49 column=16 end_column=99}

StackFrames
1 {file_location_id=1 parent_frame_id=%d}
2 {file_location_id=2 parent_frame_id=%d}
3 {file_location_id=3 parent_frame_id=%d}
4 {file_location_id=9 parent_frame_id=1}
"""
STACK = [
    SourceLocation("modèle {1} StackFrames.py", 49, "loss"),
    SourceLocation("train.py", 52, "step"),
    SourceLocation("train.py", 7, "<module>"),
]


def module_with(metadata, tables=TABLES % (1, 2, 3)):
    body = f"x = f32[] parameter(0), {metadata}\n ROOT y = f32[] negate(x), {metadata}"
    return hlo.parse(f"HloModule m\n{tables}\nENTRY main {{\n{body}\n}}")


@pytest.mark.parametrize("name", ["x", "y"])
@pytest.mark.parametrize("parents", [(1, 2, 3), (0, 1, 2)], ids=["as printed", "as in protos"])
def test_a_stack_frame_gives_the_line_and_its_callers(name, parents):
    module = module_with("metadata={stack_frame_id=3}", TABLES % parents)
    for each in (module, hlo.parse(hlo.to_mlir(module))):
        assert source_stack(find_instruction(each, name)) == STACK
        assert str(source_location(find_instruction(each, name))) == f"{STACK[0].file}:49"


def test_frames_that_call_each_other_end():
    module = module_with("metadata={stack_frame_id=3}", TABLES % (4, 2, 3))
    assert source_stack(find_instruction(module, "y")) == STACK


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ('source_file="a.py" source_line=3', "a.py:3"),
        ('source_file="a.py"', "a.py"),
        ('source_file="a.py" source_line=3 stack_frame_id=77', "a.py:3"),
        ("stack_frame_id=4", "None"),
        ('stack_frame_id="x"', "None"),
        ('op_name="y"', "None"),
    ],
)
def test_metadata_without_a_frame(fields, expected):
    module = module_with(f"metadata={{{fields}}}")
    assert str(source_location(find_instruction(module, "y"))) == expected


def test_a_frame_without_tables_gives_nothing():
    module = module_with("metadata={stack_frame_id=1}", tables="")
    assert source_location(find_instruction(module, "y")) is None


PACKAGES = "/venv/lib/python3.13/site-packages"
FLAX = f"{PACKAGES}/flax/linen/linear.py"


@pytest.mark.parametrize(
    ("innermost_first", "expected"),
    [
        ([FLAX, "model.py", "train.py"], 1),
        ([FLAX, "/usr/lib/python3/dist-packages/mine/a.py", "train.py"], 2),
        ([r"C:\\env\\Lib\\site-packages\\optax\\a.py", r"C:\\me\\a.py", "train.py"], 1),
        (["/usr/lib/python3.11/functools.py", "<frozen runpy>", "<ipython-input-3>"], 2),
        (["my-site-packages/model.py", FLAX, "train.py"], 0),
        # The user's program is itself installed, and started by its command.
        ([FLAX, f"{PACKAGES}/maxtext/layers.py", "/venv/bin/train"], 1),
        ([FLAX, f"{PACKAGES}/jax/a.py", "<frozen runpy>"], 0),
    ],
)
def test_the_line_is_the_innermost_outside_libraries(innermost_first, expected):
    rows = {
        "FileNames": [f'"{file}"' for file in innermost_first[::-1]],
        "FileLocations": [f"{{file_name_id={n} line=1}}" for n in (1, 2, 3)],
        "StackFrames": [f"{{file_location_id={n} parent_frame_id={n}}}" for n in (1, 2, 3)],
    }
    tables = "".join(f"{key}\n1 {a}\n2 {b}\n3 {c}\n\n" for key, (a, b, c) in rows.items())
    value = find_instruction(module_with("metadata={stack_frame_id=3}", tables), "y")
    assert len(source_stack(value)) == 3
    assert source_location(value) == source_stack(value)[expected]
