import pytest

import hlo_dialect as hlo
from hlo_dialect.analysis.declared_aliases import aliased_parameters, donors

ENTRY = """
ENTRY e {
  x = f32[4] parameter(0)
  y = (f32[4], f32[4]) parameter(1)
  ROOT t = (f32[4], (f32[4], f32[4])) tuple(x, y)
}"""


def with_heading(heading):
    return hlo.parse(f"HloModule m, {heading}{ENTRY}")


def test_aliases_and_donors_are_read_with_their_paths():
    module = with_heading(
        "input_output_alias={ {0}: (0, {}, may-alias), {1,0} : ( 1 , {1} ) }, "
        "buffer_donor={ (1, {0}) }"
    )
    assert aliased_parameters(module) == {(0,): (0, ()), (1, 0): (1, (1,))}
    assert donors(module) == [(1, (0,))]


@pytest.mark.parametrize(
    ("read", "name", "entry"),
    [
        (donors, "buffer_donor", "(0, {,})"),
        (aliased_parameters, "input_output_alias", "{0 0}: (0, {})"),
    ],
)
def test_a_malformed_entry_is_named(read, name, entry):
    module = with_heading(f"{name}={{ {entry} }}")
    with pytest.raises(hlo.HloError) as caught:
        read(module)
    assert caught.value.message.startswith(f"{name} {entry}: expected an integer")


@pytest.mark.parametrize(
    ("read", "name", "entries"),
    [
        (donors, "buffer_donor", "(0, {}), (1)"),
        (donors, "buffer_donor", "(-1, {})"),
        (aliased_parameters, "input_output_alias", "{0}: 0"),
        (aliased_parameters, "input_output_alias", "{0}: (0, {}), (1, {1})"),
    ],
)
def test_an_entry_of_another_form_is_not_passed_over(read, name, entries):
    with pytest.raises(hlo.HloError, match=f"{name}=.*expected only entries such as"):
        read(with_heading(f"{name}={{ {entries} }}"))


def test_comments_and_line_breaks_may_stand_between_entries():
    module = with_heading("buffer_donor={ (0, {}),\n /*index=1*/ (1, {0}) }")
    assert donors(module) == [(0, ()), (1, (0,))]
