"""Where an instruction came from, and the notes that front ends leave on it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Self

from hlo_dialect.values.syntax import quote, read_fields, unbraced, unquote


class Fields(Mapping[str, str]):
    """An immutable `{name=value ...}`. As a mapping it gives strings without their quotes."""

    SEPARATOR = ","

    def __init__(self, values: Mapping[str, str | int] | None = None, **more: str | int) -> None:
        self.spellings = {
            key: quote(value) if isinstance(value, str) else str(value)
            for key, value in {**(values or {}), **more}.items()
        }

    @classmethod
    def spelled(cls, spellings: Mapping[str, str]) -> Self:
        fields = cls()
        fields.spellings = dict(spellings)
        return fields

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls.spelled(read_fields(unbraced(text)))

    def updated(self, values: Mapping[str, str | int | None]) -> Self:
        """A copy with these fields set, or removed where the value is None."""
        kept = {key: text for key, text in self.spellings.items() if key not in values}
        added = Fields({key: value for key, value in values.items() if value is not None})
        return self.spelled(kept | added.spellings)

    def __getitem__(self, key: str) -> str:
        spelling = self.spellings[key]
        return unquote(spelling) if spelling.startswith('"') else spelling

    def __iter__(self) -> Iterator[str]:
        return iter(self.spellings)

    def __len__(self) -> int:
        return len(self.spellings)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        pairs = (f"{key}={text}" for key, text in self.spellings.items())
        return f"{{{self.SEPARATOR.join(pairs)}}}"


class Metadata(Fields):
    """An instruction's `metadata`: `op_name`, `source_file`, `source_line`, `stack_frame_id`..."""

    SEPARATOR = " "
