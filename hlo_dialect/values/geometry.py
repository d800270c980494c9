"""Slices, paddings, windows and convolution dimensions, with their HLO spellings."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from hlo_dialect.errors import HloError, clipped, require, suggestion
from hlo_dialect.rounding import ceil_div
from hlo_dialect.values.syntax import joined, read_fields, read_groups, read_integers, unbraced


class SliceDim(NamedTuple):
    start: int
    limit: int
    stride: int = 1

    @property
    def size(self) -> int:
        return ceil_div(self.limit - self.start, self.stride)


def parse_slice(text: str) -> tuple[SliceDim, ...]:
    ranges = [read_integers(group[1:-1], ":") for group in read_groups(unbraced(text))]
    require(all(len(r) in (2, 3) for r in ranges), "expected [start:limit] or [start:limit:stride]")
    return tuple(SliceDim(*numbers) for numbers in ranges)


def spell_slice(dims: Sequence[SliceDim]) -> str:
    shown = 3 if any(dim.stride != 1 for dim in dims) else 2
    ranges = (joined(dim[:shown], ":") for dim in dims)
    return "{" + ", ".join(f"[{spelled}]" for spelled in ranges) + "}"


class PadDim(NamedTuple):
    low: int = 0
    high: int = 0
    interior: int = 0

    def padded_size(self, size: int) -> int:
        return self.low + size + max(size - 1, 0) * self.interior + self.high


def parse_padding(text: str) -> tuple[PadDim, ...]:
    dims = [read_integers(dim, "_") for dim in text.split("x")] if text else []
    require(all(len(d) in (2, 3) for d in dims), "expected low_high or low_high_interior")
    return tuple(PadDim(*numbers) for numbers in dims)


def spell_padding(dims: Sequence[PadDim]) -> str:
    shown = 3 if any(dim.interior for dim in dims) else 2
    return "x".join(joined(dim[:shown], "_") for dim in dims)


class WindowDim(NamedTuple):
    size: int = 1
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1
    window_dilation: int = 1
    reversed: bool = False

    @property
    def padding(self) -> PadDim:
        """What is done to the operand before the window slides over it."""
        return PadDim(self.low, self.high, self.base_dilation - 1)

    @property
    def span(self) -> int:
        """The extent of the dilated window."""
        return max((self.size - 1) * self.window_dilation + 1, 0)

    def positions(self, size: int) -> int:
        """How many windows fit an operand dimension of `size`."""
        padded = self.padding.padded_size(size)
        return 0 if self.span > padded else (padded - self.span) // self.stride + 1


_WINDOW_FIELDS = {
    "size": ("size",),
    "stride": ("stride",),
    "pad": ("low", "high"),
    "lhs_dilate": ("base_dilation",),
    "rhs_dilate": ("window_dilation",),
    "rhs_reversal": ("reversed",),
}


def parse_window(text: str) -> tuple[WindowDim, ...]:
    spelled = read_fields(unbraced(text))
    require(not spelled or "size" in spelled, "the window has no size")
    dims = [WindowDim()] * (spelled["size"].count("x") + 1 if spelled else 0)
    for key, spelling in spelled.items():
        if key not in _WINDOW_FIELDS:
            raise HloError(f"a window has no '{key}'{suggestion(key, _WINDOW_FIELDS)}")
        rows = [read_integers(part, "_") for part in spelling.split("x")]
        fits = len(rows) == len(dims) and {len(row) for row in rows} == {len(_WINDOW_FIELDS[key])}
        require(
            fits, "{}={} does not fit a window of {} dimensions", key, clipped(spelling), len(dims)
        )
        dims = [
            dim._replace(**dict(zip(_WINDOW_FIELDS[key], row, strict=True)))  # type: ignore[arg-type]
            for dim, row in zip(dims, rows, strict=True)
        ]
    return tuple(dims)


def spell_window(dims: Sequence[WindowDim]) -> str:
    parts = []
    for key, fields in _WINDOW_FIELDS.items():
        default = [getattr(WindowDim(), field) for field in fields]
        rows = [[int(getattr(dim, field)) for field in fields] for dim in dims]
        if any(key == "size" or row != default for row in rows):
            parts.append(f"{key}={'x'.join(joined(row, '_') for row in rows)}")
    return f"{{{' '.join(parts)}}}"


class ConvolutionDims(NamedTuple):
    """`dim_labels`: a letter or digit for each dimension of the input, kernel and output."""

    input: str
    kernel: str
    output: str

    @staticmethod
    def parse(text: str) -> ConvolutionDims:
        if not (found := re.fullmatch(r"([bf\d?]+)_([io\d?]+)->([bf\d?]+)", text)):
            raise HloError(f"expected labels such as b01f_01io->b01f, found '{clipped(text)}'")
        dims = ConvolutionDims(*found.groups())
        digits = joined(range(len(dims.input_spatial)), "")
        for labels, letters in zip(dims, ("bf", "io", "bf"), strict=True):
            require(
                sorted(labels.replace("?", "")) == sorted(digits + letters),
                "'{}' must hold each of '{}' once",
                labels,
                letters + digits,
            )
        return dims

    def __str__(self) -> str:
        return f"{self.input}_{self.kernel}->{self.output}"

    @property
    def input_spatial(self) -> tuple[int, ...]:
        return _spatial(self.input)

    @property
    def kernel_spatial(self) -> tuple[int, ...]:
        return _spatial(self.kernel)

    @property
    def output_spatial(self) -> tuple[int, ...]:
        return _spatial(self.output)


def _spatial(labels: str) -> tuple[int, ...]:
    return tuple(labels.index(label) for label in sorted(labels) if label.isdigit())
