"""The engines by name."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from xdsl.dialects.builtin import ModuleOp

from hlo_dialect.interpreters.reference import evaluate

Runner: TypeAlias = Callable[..., Any]

# Each names a `function(module, *, max_steps, max_memory) -> Runner`, imported when it is used.
ENGINES = {
    "native": "tools.engines.compiler.compile",
    "reference": "tools.engines.by_name.interpret",
    "xla": "tools.xla.xla_engine.XlaExecutable",
}


def interpret(module: ModuleOp, **limits: int | None) -> Runner:
    return partial(evaluate, module, **limits)


def loader(
    engine: str, *, max_steps: int | None = None, max_memory: int | None = None
) -> Callable[[ModuleOp], Runner]:
    """What makes, of a module, a function that runs it on the engine."""
    home, _, name = ENGINES[engine].rpartition(".")
    load = getattr(importlib.import_module(f"hlo_dialect.{home}"), name)
    return partial(load, max_steps=max_steps, max_memory=max_memory)
