"""Axes: the coordinates by which devices are told apart.

An axis gives each device a coordinate, and has a prime size. So a mesh axis of 4 is two axes, and
Shardy's sub-axes need nothing of their own. Two shardings that cut alike have the same axes,
however they list their devices, and whether or not they name a mesh.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TypeAlias

import numpy as np

from hlo_dialect.values.element_types import Array
from hlo_dialect.values.meshes import counted_devices


class Axis(int):
    """Its value numbers it among those of a module, so that sets of axes have a fixed order."""

    size: int
    # Of each device.
    coordinates: Array


# Major first. Together they give a device one coordinate, as digits give a number.
Axes: TypeAlias = tuple[Axis, ...]


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod([axis.size for axis in axes])


def without(axes: Iterable[Axis], dropped: Sequence[Axis]) -> Axes:
    return tuple([axis for axis in axes if axis not in dropped])


@cache
def primes_of(number: int) -> tuple[int, ...]:
    """With repeats, in ascending order."""
    least = next((p for p in range(2, math.isqrt(number) + 1) if number % p == 0), number)
    return (least, *primes_of(number // least)) if number > 1 else ()


def stride_of(coordinates: Array, size: int) -> int | None:
    """The number for which each device's coordinate is `device // stride % size`, if any."""
    stride = int(np.argmax(coordinates != 0)) or 1
    counted = np.arange(len(coordinates)) // stride % size
    fits = len(coordinates) % (stride * size) == 0 and np.array_equal(coordinates, counted)
    return stride if fits else None


class Devices:
    """The partitions of a module, and all axes that have been met among them."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._numbers = counted_devices([count])
        self._axes: dict[bytes, Axis] = {}
        self._verdicts: dict[frozenset[Axis], bool] = {}
        self._meshes: list[frozenset[Axis]] = []
        self._others: dict[frozenset[Axis], Axes] = {}

    def axes_of(self, coordinates: Array, size: int, first: Sequence[int] = ()) -> Axes:
        """The digits of a coordinate. The major ones have the sizes `first`, if those are given."""
        found: list[Axis] = []
        coordinates = coordinates.astype(np.int64)
        while size > 1:
            primes = first[len(found) : len(found) + 1] or sorted(set(primes_of(size)))
            digits = {prime: coordinates // (size // prime) for prime in primes}
            prime = min(primes, key=lambda each: self._strangeness(digits[each], each))
            found.append(self._axis(digits[prime], prime))
            size //= prime
            coordinates = coordinates % size
        return tuple(found)

    def axes_of_grid(self, grid: Array) -> list[Axes]:
        """Those of each dimension of an array that holds every device once."""
        places = np.unravel_index(np.argsort(grid, axis=None), grid.shape) if grid.ndim else ()
        axes = [self.axes_of(place, size) for place, size in zip(places, grid.shape, strict=True)]
        if (mesh := frozenset().union(*axes)) not in self._meshes:
            self._meshes.append(mesh)
        return axes

    def _strangeness(self, digit: Array, size: int) -> int:
        """Six is two threes or three twos. The reading that other shardings share is the best."""
        return 0 if digit.tobytes() in self._axes else 1 + (stride_of(digit, size) is None)

    def _axis(self, coordinates: Array, size: int) -> Axis:
        if (axis := self._axes.get(key := coordinates.tobytes())) is None:
            axis = self._axes[key] = Axis(len(self._axes))
            axis.size, axis.coordinates = size, coordinates
        return axis

    def coordinates(self, axes: Iterable[Axis]) -> Array:
        total = np.zeros_like(self._numbers)
        for axis in axes:
            total = total * axis.size + axis.coordinates
        return total

    def are_independent(self, axes: Sequence[Axis]) -> bool:
        """Whether they could be axes of one mesh: each tuple of coordinates is equally common."""
        if len(key := frozenset(axes)) < len(axes):
            return False
        if (verdict := self._verdicts.get(key)) is None:
            verdict = any(key <= mesh for mesh in self._meshes) or self._is_uniform(axes)
            self._verdicts[key] = verdict
        return verdict

    def _is_uniform(self, axes: Sequence[Axis]) -> bool:
        each, left = divmod(self.count, size_of(axes))
        return not left and bool(np.bincount(self.coordinates(axes)).max() == each)

    def others(self, axes: Sequence[Axis]) -> Axes:
        """Axes that make a whole mesh with these independent ones."""
        if (found := self._others.get(key := frozenset(axes))) is None:
            size = self.count // size_of(axes)
            ranks = np.empty_like(self._numbers)
            ranks[np.argsort(self.coordinates(axes), kind="stable")] = self._numbers % size
            found = self._others[key] = self.axes_of(ranks, size)
        return found

    def grid(self, axes: Sequence[Axis]) -> Array:
        """The devices, with a row for each coordinate along the axes."""
        return np.argsort(self.coordinates(axes), kind="stable").reshape(size_of(axes), -1)

    def groups(self, axes: Axes, apart: Iterable[Axis]) -> Array:
        """Rows of devices that lie along `axes`, and agree in the coordinates along `apart`."""
        rows = self.grid((*without(apart, axes), *axes))
        blocks = rows.reshape(-1, size_of(axes), rows.shape[1])
        groups = blocks.swapaxes(1, 2).reshape(-1, size_of(axes))
        return groups[np.argsort(groups[:, 0])]
