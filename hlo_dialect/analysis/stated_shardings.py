"""The shardings that a module states for its arguments and results, in either annotation."""

from __future__ import annotations

import re

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from hlo_dialect.computations import get_attribute
from hlo_dialect.errors import HloError, clipped
from hlo_dialect.spelling import heading_attribute
from hlo_dialect.values.sharding import Sharding

_NAMED_MESH = re.compile(r"([\w.$-]+)\s*=\s*#sdy\.mesh<(.*?)>")
# `<@mesh, [{"x"}, {}]>`, or with the mesh spelled out in the place of its name.
_SHARDING = re.compile(r"<\s*(?:@([\w.$-]+)|mesh<(.*?)>)\s*,\s*(\[[^\]]*\])")


def shardy_shardings(value: SSAValue, attribute: str = "sharding") -> list[Sharding]:
    """Those in the frontend attribute `xla.sdy.ATTRIBUTE`, with open dimensions as they stand."""
    spelled = (get_attribute(value, "frontend_attributes") or {}).get(f"xla.sdy.{attribute}")
    if not spelled:
        return []
    module = value.owner.get_toplevel_object()
    assert isinstance(module, ModuleOp)
    heading = heading_attribute(module, "frontend_attributes").replace('\\"', '"')
    meshes, found = dict(_NAMED_MESH.findall(heading)), []
    for name, mesh, dimensions in _SHARDING.findall(spelled):
        if name and name not in meshes:
            raise HloError(f"the module has no mesh @{clipped(name)}")
        named = Sharding("named", mesh=f"mesh{meshes.get(name, mesh)}, {dimensions}")
        found.append(named.without_mesh())
    return found
