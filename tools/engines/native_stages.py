"""`--stage=steps`, `nests` and `llvm`: what the native engine makes of a module."""

from argparse import Namespace

from xdsl.dialects.builtin import ModuleOp

from hlo_dialect.computations import entry
from hlo_dialect.interpreters.native.llvm.target import Target, host_target, named_target
from hlo_dialect.interpreters.native.plan.listing import ProgramListing
from hlo_dialect.interpreters.native.plan.program import build_program
from hlo_dialect.interpreters.native.runtime.image import to_llvm
from hlo_dialect.tools.engines.compiler import prepared_for_listing


def write_steps(module: ModuleOp, options: Namespace) -> str:
    return "".join(f"{line}\n" for line in _listing(module, _target(options)).steps())


def write_nests(module: ModuleOp, options: Namespace) -> str:
    return "".join(f"{line}\n" for line in _listing(module, _target(options)).kernels())


def write_llvm(module: ModuleOp, options: Namespace) -> str:
    return to_llvm(prepared_for_listing(module, _target(options)), _target(options))


def _listing(module: ModuleOp, target: Target) -> ProgramListing:
    return ProgramListing(build_program(entry(prepared_for_listing(module, target)), target))


def _target(options: Namespace) -> Target:
    return named_target(options.cpu) if options.cpu else host_target()
