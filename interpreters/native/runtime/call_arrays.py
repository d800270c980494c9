"""The arrays of one call: its arguments, checked and ready, and fresh ones for its results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from xdsl.ir import Block

from hlo_dialect.computations import set_name
from hlo_dialect.interpreters.arguments import checked_arguments, leaves, packed, token
from hlo_dialect.interpreters.native.plan.arena import address_of, aligned_bytes
from hlo_dialect.interpreters.native.runtime.image import Image
from hlo_dialect.values.element_types import Array
from hlo_dialect.values.shapes import Shape

# To begin on a cache line costs a microsecond, which only an array of this many bytes earns back.
_WORTH_ALIGNING = 4096


class CallArrays:
    def __init__(self, image: Image) -> None:
        self._image = image
        self._parameters = Shape.tuple_of(shape for _, shape in image.parameters)
        # An argument of just these dimensions and type needs no further look.
        self._usual = [
            (shape.dims, shape.element.dtype) if shape.is_array else (None, None)
            for shape in self._parameters.elements
        ]
        pairs = zip(image.result.leaves(), image.reused, strict=True)
        new = [leaf for leaf, reused in pairs if reused is None]
        self.new_bytes = sum(leaf.nbytes for leaf in new)
        self._makers = list(map(_maker, new))
        fresh = iter(range(count := len(self._parameters.leaves()), count + len(new)))
        self._results = [next(fresh) if reused is None else reused for reused in image.reused]
        self._donated = {reused for reused in image.reused if reused is not None}

    def for_call(self, arguments: Sequence[Any]) -> list[Array]:
        arrays = list(arguments) if self._are_usual(arguments) else self._checked(arguments)
        if self._donated:
            self._make_writable(arrays)
        for make in self._makers:
            arrays.append(make())
        return arrays

    def result(self, arrays: Sequence[Array]) -> Any:
        if not self._image.result.is_tuple:
            return arrays[self._results[0]]
        return packed(self._image.result, map(arrays.__getitem__, self._results))

    def _are_usual(self, arguments: Sequence[Any]) -> bool:
        if len(arguments) != len(self._usual):
            return False
        for x, (dims, dtype) in zip(arguments, self._usual):  # noqa: B905
            if type(x) is not np.ndarray or x.shape != dims or x.dtype != dtype:
                return False
            if not ((flags := x.flags).c_contiguous and flags.aligned):
                return False
        return True

    @cached_property
    def _signature(self) -> Block:
        block = Block(arg_types=[shape.type for shape in self._parameters.elements])
        for parameter, (name, _) in zip(block.args, self._image.parameters, strict=True):
            set_name(parameter, name)
        return block

    def _checked(self, arguments: Sequence[Any]) -> list[Array]:
        checked = leaves(checked_arguments(self._signature, arguments))
        # The checked arrays are read-only views, and a donated one is to be written.
        for number, given in enumerate(_given_leaves(self._parameters, arguments)):
            if type(given) is np.ndarray and given.dtype == checked[number].dtype:
                checked[number] = given
        return [np.require(array, requirements=["C", "A"]) for array in checked]

    def _make_writable(self, arrays: list[Array]) -> None:
        """Copy each donated array that is read-only, or that another argument overlaps."""
        spans = sorted((address_of(x), n) for n, x in enumerate(arrays) if x.nbytes)
        copied = {number for number in self._donated if not arrays[number].flags.writeable}
        reach, furthest = 0, -1
        for start, number in spans:
            if start < reach:
                copied |= {number, furthest} & self._donated
            if start + arrays[number].nbytes > reach:
                reach, furthest = start + arrays[number].nbytes, number
        for number in copied:
            given = arrays[number]
            arrays[number] = _aligned_array(given.shape, given.dtype, given.nbytes)
            arrays[number][...] = given


def _given_leaves(shape: Shape, value: Any) -> Iterator[Any]:
    if not shape.is_tuple:
        yield value if shape.is_array else None
    for element, inner in zip(shape.elements, value, strict=True) if shape.is_tuple else ():
        yield from _given_leaves(element, inner)


def _maker(shape: Shape) -> Callable[[], Array]:
    if not shape.is_array:
        return token
    dims, dtype, nbytes = shape.dims, shape.element.dtype, shape.nbytes
    if nbytes < _WORTH_ALIGNING:
        return partial(np.empty, dims, dtype)
    return partial(_aligned_array, dims, dtype, nbytes)


def _aligned_array(dims: Sequence[int], dtype: np.dtype[Any], nbytes: int) -> Array:
    """Kernels are faster on it, and JAX would copy any other."""
    return np.ndarray(dims, dtype, aligned_bytes(nbytes)[0])
