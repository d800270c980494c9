"""Compiled programs on disk, in the folder that `HLO_CACHE_DIR` names."""

from __future__ import annotations

import hashlib
import os
import pickle
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from xdsl.dialects.builtin import FileLineColLoc, ModuleOp
from xdsl.ir import Attribute, SSAValue

import hlo_dialect
from hlo_dialect.attributes import HloAttr, LiteralAttr
from hlo_dialect.errors import HloWarning
from hlo_dialect.values.literals import Literal
from hlo_dialect.values.shapes import shape_of
from hlo_dialect.xdsl_private import nested_ops, operands_of

T = TypeVar("T")
# An entry has LLVM's code, pickles of NumPy and xDSL, and the sizes that SciPy's LAPACK asked for.
_DEPENDENCIES = ("llvmlite", "numpy", "ml_dtypes", "xdsl", "scipy")
_DIGEST_BYTES = hashlib.sha256().digest_size


def is_cache_on() -> bool:
    return bool(os.environ.get("HLO_CACHE_DIR"))


def cached(module: ModuleOp, settings: object, compute: Callable[[], T]) -> T:
    """What `compute` gave for an equal module, with the same `repr(settings)`, by this code."""
    key = hashlib.sha256(f"{code_version()} {settings!r}".encode())
    _digest_module(module, key.update)
    path = Path(os.path.expanduser(os.environ["HLO_CACHE_DIR"]), key.hexdigest())
    try:
        stored = memoryview(path.read_bytes())
    except OSError:
        stored = memoryview(b"")
    if _checksum(path, stored[_DIGEST_BYTES:]) == stored[:_DIGEST_BYTES]:
        found: T = pickle.loads(stored[_DIGEST_BYTES:])
        return found
    _store(path, pickle.dumps(computed := compute()))
    return computed


def _checksum(path: Path, content: bytes | memoryview) -> bytes:
    """It covers the name too, so an entry is of no use in the place of another."""
    checksum = hashlib.sha256(path.name.encode())
    checksum.update(content)
    return checksum.digest()


def _store(path: Path, content: bytes) -> None:
    """By renaming, so that another process sees all of it or nothing."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, suffix=".part") as folder:
            part = Path(folder, path.name)
            part.touch(mode=0o600)
            part.write_bytes(_checksum(path, content) + content)
            part.replace(path)
    except OSError as error:
        message = f"compiled code cannot be kept in HLO_CACHE_DIR, {path.parent}: {error.strerror}"
        warnings.warn(message, HloWarning, 1)


@cache
def code_version() -> str:
    """It changes with any source file, which a version number would not in a working copy."""
    # Without importing them, which takes longer than loading an entry.
    files = [spec.origin for spec in map(find_spec, _DEPENDENCIES) if spec and spec.origin]
    folders = {Path(hlo_dialect.__file__).parent}
    folders |= {Path(__file__).parents[2] / name for name in ("interpreters", "passes", "tools")}
    for top in sorted(folders):
        for folder, inner, names in os.walk(top):
            inner[:] = sorted(set(inner) - {"__pycache__"})
            files += (os.path.join(folder, name) for name in sorted(names))
    stamps = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
    return hashlib.sha256(f"{sys.version} {stamps}".encode()).hexdigest()


def _digest_module(module: ModuleOp, update: Callable[[bytes], None]) -> None:
    """All but the metadata, and several times faster than writing it. Errors quote its places."""
    numbers: dict[SSAValue, int] = {}
    lines = []

    def spelled(attribute: Attribute) -> str:
        if isinstance(attribute, LiteralAttr):
            _digest_literal(attribute.data, update)
            return ""
        return attribute.spelling if isinstance(attribute, HloAttr) else str(attribute)

    for op in (module, *nested_ops(module)):
        parts: list[Any] = [op.name, [numbers[operand] for operand in operands_of(op)]]
        defined: list[SSAValue] = [*op.results]
        for region in op.regions:
            parts.append([len(block.args) for block in region.blocks])
            defined += (argument for block in region.blocks for argument in block.args)
        for value in defined:
            numbers[value] = len(numbers)
            parts += value.name_hint, shape_of(value)
        for name, attribute in (*op.properties.items(), *op.attributes.items()):
            if name not in ("metadata", "function_type"):
                parts += name, spelled(attribute)
        if isinstance(op.location, FileLineColLoc):
            parts += op.location.filename.data, op.location.line.data, op.location.column.data
        lines.append(repr(parts))
    update("\n".join(lines).encode(errors="surrogateescape"))


def _digest_literal(literal: Literal, update: Callable[[bytes], None]) -> None:
    update(b"elided" if literal.is_elided else b"data" + (literal.data or b""))
    for element in literal.elements:
        _digest_literal(element, update)
