"""Integer expressions over loop variables, with bounds. They say which element an op reads."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias


class Var(NamedTuple):
    """A loop variable in `range(extent)`. `serial` tells apart those of equal extent."""

    extent: int
    serial: int


class Quotient(NamedTuple):
    """`dividend // divisor`, where the dividend is never negative."""

    dividend: Index
    divisor: int


class Runtime(NamedTuple):
    """A number that is read from data and clamped to `0..high`. It varies with `vars`."""

    source: Hashable
    high: int
    vars: frozenset[Var]


Atom: TypeAlias = Var | Quotient | Runtime


class Index:
    """`constant + sum(factor * atom)`. It always lies in `low..high`. Immutable."""

    __slots__ = ("_hash", "constant", "high", "low", "terms", "vars")

    def __init__(self, constant: int = 0, terms: dict[Atom, int] | None = None) -> None:
        self.constant = self.low = self.high = int(constant)
        self.terms = terms or {}
        self.vars: frozenset[Var] = frozenset()
        for atom, factor in self.terms.items():
            low, high, variables = _describe(atom)
            self.low += factor * (low if factor > 0 else high)
            self.high += factor * (high if factor > 0 else low)
            self.vars |= variables
        self._hash = hash((self.constant, frozenset(self.terms.items())))

    @staticmethod
    def of(atom: Atom) -> Index:
        index = Index(0, {atom: 1})
        return Index(index.low) if index.low == index.high else index

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and (self.constant, self.terms) == (
            other.constant,
            other.terms,
        )

    def __repr__(self) -> str:
        return " + ".join(
            [*(f"{factor}*{atom}" for atom, factor in self.terms.items()), str(self.constant)]
        )

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return weighted_sum([(self, 1)], other) if other else self
        return weighted_sum([(self, 1), (other, 1)])

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return self if factor == 1 else weighted_sum([(self, factor)])

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        if self.low // divisor == self.high // divisor:
            return Index(self.low // divisor)
        whole, rest = self._split(divisor)
        carried = rest.low // divisor
        whole, rest = whole + carried, rest - carried * divisor
        if rest.high < divisor:
            return whole
        # (64 * h + c) // 256 is h // 4 if c stays below 64.
        for common in sorted({math.gcd(factor, divisor) for factor in rest.terms.values()} - {1}):
            coarse, fine = rest._split(common)
            if fine.low >= 0 and fine.high < common:
                return whole + coarse // (divisor // common)
        return whole + Index.of(Quotient(rest, divisor))

    def __mod__(self, divisor: int) -> Index:
        # As a difference, it cancels when the quotient is multiplied out again.
        remainder = weighted_sum([(self, 1), (self // divisor, -divisor)])
        remainder.low, remainder.high = max(remainder.low, 0), min(remainder.high, divisor - 1)
        return remainder

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`whole` and `rest`, such that `self == whole * divisor + rest`."""
        whole = {atom: f // divisor for atom, f in self.terms.items() if f % divisor == 0}
        rest = {atom: f for atom, f in self.terms.items() if atom not in whole}
        return Index(self.constant // divisor, whole), Index(self.constant % divisor, rest)

    def is_within(self, size: int) -> bool:
        return self.low >= 0 and self.high < size

    def stride(self, var: Var) -> int | None:
        """How much it grows when `var` does by one; None if that is not the same everywhere."""
        if var not in self.vars:
            return 0
        if any(type(atom) is not Var and var in vars_of(atom) for atom in self.terms):
            return None
        return self.terms[var]

    @property
    def is_affine(self) -> bool:
        return all(type(atom) is Var for atom in self.terms)


ZERO = Index()
# One index for each dimension of an array.
Point: TypeAlias = tuple[Index, ...]


def _describe(atom: Atom) -> tuple[int, int, frozenset[Var]]:
    if isinstance(atom, Var):
        return 0, atom.extent - 1, frozenset([atom])
    if isinstance(atom, Quotient):
        dividend, divisor = atom
        return dividend.low // divisor, dividend.high // divisor, dividend.vars
    return 0, atom.high, atom.vars


def vars_of(atom: Atom) -> frozenset[Var]:
    return _describe(atom)[2]


def point_vars(point: Iterable[Index]) -> frozenset[Var]:
    return frozenset[Var]().union(*[index.vars for index in point])


def weighted_sum(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    terms: dict[Atom, int] = {}
    low = high = constant
    for index, weight in parts:
        constant += index.constant * weight
        low += weight * (index.low if weight > 0 else index.high)
        high += weight * (index.high if weight > 0 else index.low)
        for atom, factor in index.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * weight
    total = Index(constant, {atom: factor for atom, factor in terms.items() if factor})
    total.low, total.high = max(total.low, low), min(total.high, high)
    return total


def linearize(point: Sequence[Index], dims: Sequence[int]) -> Index:
    """The row-major offset of `point` in an array of `dims`."""
    if len(point) == 1:
        return point[0]
    return weighted_sum((index, math.prod(dims[d + 1 :])) for d, index in enumerate(point))


def delinearize(offset: Index, dims: Sequence[int]) -> Point:
    """The inverse of `linearize`. An offset out of range gives a first index out of range."""
    point: list[Index] = []
    for size in reversed(dims[1:]):
        point.append(offset % size)
        offset = offset // size
    return (offset, *reversed(point)) if dims else ()


def fresh_point(dims: Iterable[int], taken: Iterable[Var] = ()) -> tuple[tuple[Var, ...], Point]:
    """Loop variables that run over `dims`, and the point that they form.

    Each is the first of its extent that is not `taken`. So two loops over one row use one
    variable, and what both compute is recognisably the same.
    """
    used, variables, point = set(taken), [], []
    for size in dims:
        var = Var(int(size), 0)
        while var in used:
            var = Var(var.extent, var.serial + 1)
        if size > 1:
            used.add(var)
            variables.append(var)
        point.append(Index(0, {var: 1}) if size > 1 else ZERO)
    return tuple(variables), tuple(point)


def trips(variables: Iterable[Var]) -> int:
    return math.prod([var.extent for var in variables])
