"""The colours of boxes: one for each kind of op, a scale of heat, and any number of others."""

from __future__ import annotations

import colorsys
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from xdsl.ir import Operation

from hlo_dialect import ops


class Colors(NamedTuple):
    fill: str
    border: str


class Family(Enum):
    PARAMETER = Colors("#ffe8c7", "#d9922e")
    CONSTANT = Colors("#f3efe4", "#a89f86")
    ELEMENTWISE = Colors("#ffffff", "#8b95a3")
    MOVEMENT = Colors("#dff3df", "#5fa365")
    REDUCTION = Colors("#ebdff8", "#9468c7")
    LINEAR_ALGEBRA = Colors("#d3e5fc", "#3f7fd1")
    CONTROL_FLOW = Colors("#fff6bd", "#bfa416")
    FUSION = Colors("#d5f2f0", "#33a09a")
    COMMUNICATION = Colors("#fddcdc", "#d65f5f")
    TUPLE = Colors("#eceff3", "#a9b1bc")
    OTHER = Colors("#fbdff0", "#c763a0")


PLAIN = Family.ELEMENTWISE.value
# The hottest first. Dark text can be read on all of them.
HEAT = (
    Colors("#f98d7a", "#e0230f"),
    Colors("#fdb986", "#e06a10"),
    Colors("#fedd9e", "#c99419"),
    Colors("#fdf3c9", "#a39c55"),
    Colors("#e9f0f7", "#6e8cab"),
)

# An op's family is that of its file in `ops`, but for the exceptions.
_FAMILIES = {
    "asynchronous": Family.COMMUNICATION,
    "batch_norm": Family.REDUCTION,
    "collectives": Family.COMMUNICATION,
    "control_flow": Family.CONTROL_FLOW,
    "elementwise": Family.ELEMENTWISE,
    "indexing": Family.MOVEMENT,
    "linear_algebra": Family.LINEAR_ALGEBRA,
    "movement": Family.MOVEMENT,
    "reductions": Family.REDUCTION,
    "transfers": Family.COMMUNICATION,
    "values": Family.TUPLE,
}
_EXCEPTIONS: dict[type[Operation], Family] = {
    ops.ConstantOp: Family.CONSTANT,
    ops.IotaOp: Family.CONSTANT,
    ops.CopyOp: Family.MOVEMENT,
    ops.FusionOp: Family.FUSION,
    ops.CustomCallOp: Family.OTHER,
    ops.UnknownOp: Family.OTHER,
}
_FIRST_HUE, _GOLDEN_TURN = 0.58, 0.381966
# After five hues the next come close to those, so they take another lightness and saturation.
_HUES_IN_A_SHADE, _SHADES = 5, ((0.87, 0.8), (0.74, 0.8), (0.74, 1.0), (0.7, 1.0))


def family_of(op: Operation) -> Family:
    family = type(op).__module__.removeprefix(f"{ops.__name__}.")
    return _EXCEPTIONS.get(type(op)) or _FAMILIES.get(family, Family.OTHER)


def distinct_colors(labels: Iterable[str]) -> dict[str, Colors]:
    """Colours for each distinct label. Each hue falls into the widest gap that is left."""
    colors: dict[str, Colors] = {}
    for number, label in enumerate(dict.fromkeys(labels)):
        hue = (_FIRST_HUE + number * _GOLDEN_TURN) % 1
        lightness, saturation = _SHADES[number // _HUES_IN_A_SHADE % len(_SHADES)]
        colors[label] = Colors(_hex(hue, lightness, saturation), _hex(hue, lightness - 0.42, 0.55))
    return colors


def _hex(hue: float, lightness: float, saturation: float) -> str:
    channels = colorsys.hls_to_rgb(hue, lightness, saturation)
    return "#" + bytes(round(255 * each) for each in channels).hex()
