import pytest

import hlo_dialect as hlo
from hlo_dialect.analysis.attribution import Attribution, Attributions, Context
from hlo_dialect.computations import entry, root


@pytest.mark.parametrize(
    ("op_name", "scope", "direction"),
    [
        ("jit(f)/jvp(Model)/dense/dot_general", "jit(f) Model dense", "forward"),
        ("jit(f)/transpose(jvp(Model))/dense/transpose", "jit(f) Model dense", "backward"),
        ("jit(f)/transpose(jvp(vmap()))/mul", "jit(f)", "backward"),
        ("jit(f)/jvp(jit(relu))/max", "jit(f) jit(relu)", "forward"),
        ("jit(f)/transpose(jvp(a))/b/jvp(a)/b/checkpoint/c/sin", "jit(f) a b c", "backward"),
        ("jit(f)/transpose(jvp(a))/b/jvp(a)/b/add_any", "jit(f) a b", "backward"),
        (
            "jit(f)/transpose(jvp(a))/while/body/b/b/checkpoint/rematted_computation/c/sin",
            "jit(f) a while body b c",
            "recomputed",
        ),
        ("jit(f)/jvp(block)/block/add", "jit(f) block block", "forward"),
        ("jit(f)/jit(main)/transpose[permutation=(1/2, 0)]", "jit(f)", "not differentiated"),
        ("jit(f)/jit(transpose)/transpose", "jit(f) jit(transpose)", "not differentiated"),
        ("aten__hardtanh_backward", "aten__hardtanh_backward", "backward"),
        ("gradient_tape/model/dense/MatMul", "gradient_tape model dense", "backward"),
        ("", "", None),
    ],
)
def test_an_op_name_gives_scope_and_direction(op_name, scope, direction):
    attribution = Attribution(op_name)
    assert (" ".join(attribution.scope), attribution.direction) == (scope, direction)


@pytest.mark.parametrize(
    "merged", ["jit(f)/query/add;jit(f)/key/add", "jit(f)/(query/add:key/add:value/add)"]
)
def test_a_merged_instruction_goes_by_its_first_name(merged):
    module = hlo.parse(f'ENTRY e {{ x = f32[] parameter(0), metadata={{op_name="{merged}"}} }}')
    assert Attributions().of(root(entry(module)), Context()).scope == ("jit(f)", "query")
