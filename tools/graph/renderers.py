"""The forms that a drawing can take: ours, and those that users register."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from hlo_dialect.errors import require
from hlo_dialect.tools.io.stages import STAGES, Stage

Renderer = Callable[[str], str | bytes]
RendererT = TypeVar("RendererT", bound=Renderer)

REGISTERED: dict[str, Renderer] = {}


def register_renderer(name: str) -> Callable[[RendererT], RendererT]:
    """A decorator for a function from DOT text to text or bytes.

    It then serves `draw(module).render(name)` and `hlo-opt --stage=name`.
    """
    require(isinstance(name, str), "a renderer needs a name: @register_renderer('name')")
    require(name in REGISTERED or name not in STAGES, "there is a stage called '{}' already", name)

    def register(renderer: RendererT) -> RendererT:
        REGISTERED[name] = renderer
        summary = (renderer.__doc__ or "").strip().partition("\n")[0]
        STAGES[name] = Stage(STAGES["dot"].writer, summary or "a registered renderer")
        return renderer

    return register
