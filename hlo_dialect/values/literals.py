"""Constants, held as bytes so that NaN payloads and signed zeros survive."""

from __future__ import annotations

import math
import re
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from hlo_dialect.errors import HloError, HloWarning, clipped, require
from hlo_dialect.limits import MAX_RANK, MAX_SPLAT_BYTES
from hlo_dialect.values.element_types import (
    PRED,
    Array,
    ElementType,
    element_type,
    element_type_of_dtype,
)
from hlo_dialect.values.shapes import Shape
from hlo_dialect.values.syntax import INTEGER, group_end

# What an engine computes: an array, or nested tuples of them.
Value: TypeAlias = Array | tuple["Value", ...]

_NUMBER = re.compile(r"-?nan\(\w*\)|[^\s,{}()]++")
_NAN = re.compile(r"(-?)nan\(0x([0-9a-fA-F]+)\)")
_ELIDED = re.compile(r"\s*\{\s*\.\.\.\s*\}\s*")
_TUPLE_MARK = re.compile(r"[,({]")
_INTEGER = re.compile(INTEGER)
_SEPARATORS = str.maketrans("{}(),", "     ")
_NOT_MARKS = bytes(set(range(256)) - set(b"{}(),"))
_TRUTH = {"true": "1", "false": "0"}

ELIDED = "its value was left out of the dump, as {...}"


@dataclass(frozen=True)
class Literal:
    """An array in row-major order, or a tuple of literals. `data` is None if it was elided."""

    shape: Shape
    data: bytes | None = b""
    elements: tuple[Literal, ...] = ()
    # XLA prints a negative zero as `-0`, but reads that as +0. So we write `-0.0`, except for the
    # numbers at these positions: they were read as `-0`, and XLA must get them back unchanged.
    bare_zeros: tuple[int, ...] = ()

    @staticmethod
    def of(value: Any, element: ElementType | str | None = None) -> Literal:
        """From an array, a number, or nested tuples of them."""
        if isinstance(value, tuple):
            elements = tuple(Literal.of(item, element) for item in value)
            return Literal(Shape.tuple_of(e.shape for e in elements), b"", elements)
        if element and type(value) in (int, float) and element_type(element).is_integer:
            low, high = element_type(element).integer_range
            require(low <= value <= high and value % 1 == 0, "{} does not fit {}", value, element)
        array = np.asarray(value, None if element is None else element_type(element).dtype)
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        return Literal(Shape(element_type_of_dtype(array.dtype), array.shape), array.tobytes())

    @staticmethod
    def parse(text: str, shape: Shape) -> Literal:
        if _ELIDED.fullmatch(text):
            return Literal(shape, None)
        if shape.is_tuple:
            pairs = zip(_split_tuple(text, shape), shape.elements, strict=True)
            return Literal(shape, b"", tuple(Literal.parse(*pair) for pair in pairs))
        require(shape.is_array and not shape.is_unbounded, "a constant cannot be a {}", shape)
        if shape.rank and shape.size and "{" not in text:
            return _first_element_only(text, shape)
        numbers = _split_numbers(text, shape)
        component = shape.element.component
        data = _read_numbers(numbers, component).tobytes()
        if not (component.is_float and "-0" in numbers):
            return Literal(shape, data)
        return Literal(shape, data, (), tuple(i for i, n in enumerate(numbers) if n == "-0"))

    def __str__(self) -> str:
        if self.data is None:
            return "{...}"
        if self.shape.is_tuple:
            return f"({', '.join(map(str, self.elements))})"
        component = self.shape.element.component
        bits = np.frombuffer(self.data, f"u{component.itemsize}")
        distinct, positions = np.unique(bits, return_inverse=True) if len(bits) > 1 else (bits, ...)
        spelled = _spell_numbers(distinct.view(component.dtype), component)
        items = np.array(spelled, object)[positions].tolist()
        for position in self.bare_zeros:
            items[position] = "-0"
        if self.shape.element.is_complex:
            items = [f"({re}, {im})" for re, im in zip(items[::2], items[1::2], strict=True)]
        return _nested(items, self.shape.dims, ", ")

    @property
    def is_elided(self) -> bool:
        return self.data is None or any(element.is_elided for element in self.elements)

    @cached_property
    def array(self) -> Array:
        """A read-only view of an array literal."""
        if self.data is None:
            raise HloError(ELIDED)
        require(self.shape.rank <= MAX_RANK, "a constant is limited to {} dimensions", MAX_RANK)
        return np.frombuffer(self.data, self.shape.element.dtype).reshape(self.shape.dims)

    @property
    def value(self) -> Value:
        if self.shape.is_tuple and self.data is not None:
            return tuple(element.value for element in self.elements)
        return self.array

    @property
    def first_element(self) -> Array:
        return self.array.reshape(-1)[:1].reshape(())

    @cached_property
    def is_splat(self) -> bool:
        """Whether this is an array of one or more elements that all have the same bits."""
        if not self.data:
            return False
        return self.data == self.data[: self.shape.element.itemsize] * self.shape.size


def _first_element_only(text: str, shape: Shape) -> Literal:
    """XLA reads `f32[3] constant(5)` as {5, 0, 0}, which is seldom what was meant."""
    require(shape.nbytes <= MAX_SPLAT_BYTES, "a constant is limited to 1 GiB; use a broadcast")
    scalar = Literal.parse(text, shape.with_dims(()))
    first = scalar.array.tobytes()
    if shape.size > 1 and any(first):
        message = f"{shape} constant({text.strip()}) sets only the first element, as in XLA"
        warnings.warn(message, HloWarning, stacklevel=2)
    return replace(scalar, shape=shape, data=first.ljust(shape.nbytes, b"\0"))


def _split_tuple(text: str, shape: Shape) -> list[str]:
    text = text.strip()
    require(text[:1] + text[-1:] == "()", "a constant of {} needs parentheses", shape)
    parts, start, position = [], 1, 1
    while mark := _TUPLE_MARK.search(text, position):
        if mark[0] == ",":
            parts.append(text[start : mark.start()])
            start = position = mark.end()
        else:
            position = group_end(text, mark.start())
    parts += [text[start:-1]] if parts or text[start:-1].strip() else []
    require(len(parts) == len(shape.elements), "the constant does not fit {}", shape)
    return parts


def _nested(items: list[str], dims: tuple[int, ...], separator: str) -> str:
    for axis in reversed(range(len(dims))):
        size, rows = dims[axis], math.prod(dims[:axis])
        items = [f"{{{separator.join(items[i * size : (i + 1) * size])}}}" for i in range(rows)]
    return items[0]


def _split_numbers(text: str, shape: Shape) -> list[str]:
    has_payloads = "nan(" in text
    numbers = _NUMBER.findall(text) if has_payloads else text.translate(_SEPARATORS).split()
    expected = shape.size * (2 if shape.element.is_complex else 1)
    require(
        len(numbers) == expected,
        "a constant of {} needs {} numbers, found {}",
        shape,
        expected,
        len(numbers),
    )
    rows = max((math.prod(shape.dims[:axis]) for axis in range(shape.rank)), default=0)
    items = ["(,)" if shape.element.is_complex else ""] * shape.size
    bare = _NUMBER.sub("", text) if has_payloads else text
    require(
        rows <= len(text) and _skeleton(bare) == _skeleton(_nested(items, shape.dims, ",")),
        "the braces and commas of the constant do not fit {}",
        shape,
    )
    return numbers


def _skeleton(text: str) -> bytes:
    """The brackets and commas, but for the commas after a row, on which XLA does not insist."""
    return text.encode().translate(None, _NOT_MARKS).replace(b"},", b"}")


def _read_numbers(numbers: list[str], element: ElementType) -> Array:
    # Large constants repeat themselves, so each distinct spelling is read once.
    distinct = {number: position for position, number in enumerate(dict.fromkeys(numbers))}
    read = _read_floats if element.is_float else _read_integers
    return read(list(distinct), element)[np.fromiter(map(distinct.get, numbers), np.intp)]


def _read_integers(numbers: list[str], element: ElementType) -> Array:
    low, high = element.integer_range
    values = []
    for number in numbers:
        spelled = _TRUTH.get(number, number) if element is PRED else number
        require(_INTEGER.fullmatch(spelled), "'{}' is not a {}", clipped(number), element)
        value = int(spelled)
        if element.name == "u64" and -(1 << 63) <= value < 0:
            value += 1 << 64
        require(low <= value <= high, "{} is out of range for {}", number, element)
        values.append(value)
    return np.array(values, np.int64 if low else np.uint64).astype(element.dtype)


def _read_floats(numbers: list[str], element: ElementType) -> Array:
    wide = np.empty(len(numbers))
    payloads = {}
    for position, number in enumerate(numbers):
        try:
            wide[position] = float(number)
        except ValueError:
            if not (nan := _NAN.fullmatch(number)):
                raise HloError(f"'{clipped(number)}' is not a number") from None
            wide[position], payloads[position] = float(f"{nan[1]}nan"), int(nan[2], 16)
    with np.errstate(all="ignore"):
        values = wide.astype(element.dtype)
        overflowed = np.isfinite(wide) & ~np.isfinite(values) & (wide != 0)
    if overflowed.any():
        raise HloError(f"{numbers[int(overflowed.argmax())]} is out of range for {element}")
    bits = values.view(f"u{element.itemsize}")
    for position, payload in payloads.items():
        mask = _payload_mask(element)
        require(0 < payload <= mask, "{} is not a NaN of {}", numbers[position], element)
        bits[position] = int(bits[position]) & ~mask | payload
    return values


def _payload_mask(element: ElementType) -> int:
    """The bits of a NaN that are free. The `fn` types have none."""
    return 0 if "fn" in element.name else (1 << int(element.float_info.nmant)) - 1


def _spell_numbers(values: Array, element: ElementType) -> list[str]:
    if element is PRED:
        return ["true" if value else "false" for value in values.tolist()]
    if element.is_integer:
        return list(map(str, values.tolist()))
    short, exact = (15, 17) if element.bits == 64 else (6, 9)
    with np.errstate(all="ignore"):
        wide = values.astype(np.float64)
        spelled = [f"{value:.{short}g}" for value in wide.tolist()]
        differing = np.array(spelled, np.float64).astype(values.dtype) != values
    for position in np.flatnonzero(differing):
        if math.isnan(wide[position]):
            spelled[position] = _spell_nan(values[position : position + 1], element)
        else:
            # XLA refuses a part of a complex number whose digits round up past the largest float.
            is_largest = abs(wide[position]) == element.float_info.max
            spelled[position] = f"{wide[position]:.{17 if is_largest else exact}g}"
    return ["-0.0" if each == "-0" else each for each in spelled]


def _spell_nan(nan: Array, element: ElementType) -> str:
    bits, mask = int(nan.view(f"u{element.itemsize}")[0]), _payload_mask(element)
    sign = "-" if bits >> element.bits - 1 and element.has_sign_bit else ""
    is_quiet = bits & mask == (mask + 1) // 2
    return f"{sign}nan" if is_quiet else f"{sign}nan({bits & mask:#x})"
