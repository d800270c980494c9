"""The shardings that a module states for its arguments and results, in either annotation."""

from __future__ import annotations

import re

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from hlo_dialect.computations import get_attribute
from hlo_dialect.errors import HloError, clipped
from hlo_dialect.spelling import heading_attribute
from hlo_dialect.values.meshes import Mesh
from hlo_dialect.values.sharding import Sharding

_NAMED_MESH = re.compile(r"([\w.$-]+)\s*=\s*#sdy\.mesh<(.*?)>")
# `<@mesh, [{"x"}, {}]>`, or with the mesh spelled out in the place of its name.
_SHARDING = re.compile(r"<\s*(?:@([\w.$-]+)|mesh<(.*?)>)\s*,\s*(\[[^\]]*\])([^<>]*)")
_UNREDUCED = re.compile(r"unreduced\s*=\s*(\{.*?\})")


def shardy_shardings(value: SSAValue, attribute: str = "sharding") -> list[Sharding]:
    """Those in the frontend attribute `xla.sdy.ATTRIBUTE`, with open dimensions as they stand.

    On the border of a manual region, only the region's own axes count as unreduced.
    """
    notes = get_attribute(value, "frontend_attributes") or {}
    if not (spelled := notes.get(f"xla.sdy.{attribute}")):
        return []
    module = value.owner.get_toplevel_object()
    assert isinstance(module, ModuleOp)
    heading = heading_attribute(module, "frontend_attributes").replace('\\"', '"')
    meshes, found = dict(_NAMED_MESH.findall(heading)), []
    for name, mesh, dimensions, rest in _SHARDING.findall(spelled):
        if name and name not in meshes:
            raise HloError(f"the module has no mesh @{clipped(name)}")
        mesh = meshes.get(name, mesh)
        unreduced = _unreduced(Mesh.parse(mesh), rest, notes.get("xla.sdy.manual_axes"))
        found.append(Sharding("named", mesh=f"mesh{mesh}, {dimensions}{unreduced}").without_mesh())
    return found


def _unreduced(mesh: Mesh, text: str, manual: str | None) -> str:
    """The end of a sharding with the unreduced axes of `text`, as far as they are `manual`."""
    names = {part.name for part in (mesh.whole_axes if manual is None else mesh.parts(manual))}
    parts = mesh.parts("".join(_UNREDUCED.findall(text)))
    kept = [f'"{name}":({before}){size}' for name, before, size in parts if name in names]
    return f", unreduced={{{', '.join(kept)}}}" if kept else ""
