"""hlo-run: runs a module, and shows, saves or compares its results."""

from __future__ import annotations

import signal
import sys
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from hlo_dialect import ops
from hlo_dialect.analysis.devices import Spread, running_spread
from hlo_dialect.computations import entry, terminator
from hlo_dialect.errors import HloError, require
from hlo_dialect.interpreters.arguments import checked_arguments, describe_parameter
from hlo_dialect.interpreters.budget import check_arrays_fit, check_memory, trips_so_far
from hlo_dialect.interpreters.devices.shards import arguments_by_copy, random_arguments_by_copy
from hlo_dialect.interpreters.random_inputs import fill_elided_constants, random_arguments
from hlo_dialect.ops.base import blame, tuple_or_single
from hlo_dialect.ops.checks import describe
from hlo_dialect.tools.checking.comparison import Tolerance, difference
from hlo_dialect.tools.checking.divergence import Engines
from hlo_dialect.tools.checking.nan_report import nan_report
from hlo_dialect.tools.commands import cli
from hlo_dialect.tools.commands.pipeline import (
    add_pipeline_arguments,
    passes_of,
    run_pipeline,
    working_on,
)
from hlo_dialect.tools.commands.progress import showing_progress
from hlo_dialect.tools.engines import by_name as engines
from hlo_dialect.tools.engines.profiling import profile, profile_table
from hlo_dialect.tools.io.array_files import load_arguments, save_results
from hlo_dialect.tools.io.files import check_writable, read_module_source
from hlo_dialect.tools.reports.summaries import result_lines
from hlo_dialect.values.literals import ELIDED
from hlo_dialect.values.shapes import shape_of
from hlo_dialect.xdsl_private import nested_ops


def make_parser() -> ArgumentParser:
    parser = cli.make_parser("hlo-run", "Run an HLO module.")
    add_pipeline_arguments(parser)
    add = parser.add_argument
    add(
        "--engine", choices=engines.ENGINES, default="native", help="what runs it (default: native)"
    )
    cli.add_inputs_argument(parser, "the arguments, or one .npz of them (default: random)")
    cli.add_random_arguments(parser)
    cli.add_output_argument(
        parser, metavar="FILE.npz", help="save the results instead of showing them"
    )
    add(
        "--compare-with",
        choices=engines.ENGINES,
        help="run this engine too, and fail if the results differ",
    )
    cli.add_tolerance_arguments(parser)
    add(
        "--trace-nan",
        action="store_true",
        help="find the instruction that made the first NaN in the results",
    )
    add("--profile", action="store_true", help="list the time by instruction")
    add("--max-steps", type=cli.count, metavar="N", help="stop after N trips of all loops together")
    add(
        "--max-memory",
        type=cli.byte_size,
        metavar="SIZE",
        help="refuse a run that needs more, such as 4G",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run_command(make_parser(), _run, argv)


def _run(options: Namespace) -> int:
    _check_flags(options)
    passes = passes_of(options)
    limits = {"max_steps": options.max_steps, "max_memory": options.max_memory}
    source = read_module_source(options.file, options.module)
    with working_on(source, options) as module, _interruptible(options):
        with showing_progress(_status):
            _settle_elided_constants(module, options)
            run_pipeline(module, passes, options, source.form)
            arguments = _arguments(module, options)
            if options.profile:
                result, seconds = profile(options.engine, module, arguments, **limits)
            else:
                result = engines.loader(options.engine, **limits)(module)(*arguments)
        if not options.output:
            returned = [shape_of(value) for value in terminator(entry(module)).operands]
            print(
                *result_lines(result, tuple_or_single(returned)),
                sep="\n",
            )
        remarks = sys.stderr if options.output == "-" else None
        if options.profile:
            print(*profile_table(seconds), sep="\n", file=remarks)
        if options.trace_nan:
            with showing_progress(_status):
                lines = nan_report(module, arguments, result, **limits)
            print(*lines, sep="\n", file=remarks)
        if options.compare_with:
            with showing_progress(_status):
                _compare(module, arguments, result, options, limits)
            print(f"{options.engine} and {options.compare_with} agree", file=remarks)
    if options.output:
        save_results(options.output, result)
    return 0


def _check_flags(options: Namespace) -> None:
    cli.check_engines(options)
    cli.require_usage(
        not (options.profile and options.engine == "xla"),
        "--profile works with the native and reference engines",
    )
    if options.output:
        cli.require_usage(
            not options.output.endswith(".npy"),
            f"results are saved as an .npz, so {options.output} would not be what its name says",
        )
        check_writable(options.output)


@contextmanager
def _interruptible(options: Namespace) -> Iterator[None]:
    """Nothing stops a run on XLA, and Python would wait for it. So Ctrl-C ends the process."""
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if "xla" not in (options.engine, options.compare_with) or not is_main:
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _status() -> str:
    trips = trips_so_far()
    return f"running: {trips:,} trips of loops" if trips else "running"


def _settle_elided_constants(module: ModuleOp, options: Namespace) -> None:
    if options.random_constants:
        fill_elided_constants(module, options.seed)
    for op in nested_ops(module):
        if isinstance(op, ops.ConstantOp) and op.literal.is_elided and op.result.uses:
            raise blame(op, HloError(f"{ELIDED}; try --random-constants"))


def _arguments(module: ModuleOp, options: Namespace) -> Sequence[Any]:
    block = entry(module)
    check_arrays_fit(module)
    spread = running_spread(module) if options.engine == "xla" else Spread()
    require(
        spread.copies == 1 or not (options.trace_nan or options.compare_with),
        "each of {} devices runs a copy of the module, which no other engine can do, "
        "so neither --compare-with nor --trace-nan works",
        spread.copies,
    )
    if options.inputs:
        loaded = load_arguments(
            options.inputs.split(","),
            block,
            check=partial(arguments_by_copy, spread=spread),
            max_memory=options.max_memory,
        )
        return loaded if spread.copies > 1 else checked_arguments(block, loaded)
    total = 0
    for parameter in block.args:
        total += max(shape_of(parameter).nbytes, 0) * spread.copies
        try:
            check_memory(total, None, options.max_memory)
        except HloError as error:
            raise HloError(f"{describe_parameter(block, parameter.index)}: {error}") from None
    if spread.copies > 1:
        return random_arguments_by_copy(block, spread, options.seed)
    return random_arguments(module, options.seed)


def _compare(
    module: ModuleOp, arguments: Sequence[Any], result: Any, options: Namespace, limits: Any
) -> None:
    tolerance = Tolerance(options.abs_error_bound, options.rel_error_bound)
    loaders = [
        engines.loader(engine, **limits) for engine in (options.engine, options.compare_with)
    ]
    if (problem := difference(result, loaders[1](module)(*arguments), tolerance)) is None:
        return
    message = f"{options.engine} and {options.compare_with} disagree: {problem}"
    found = Engines(loaders[0], loaders[1], tolerance).first_divergence(entry(module), arguments)
    if found is None:
        raise HloError(
            f"{message}\nwith every value kept as a result they agree, so a fusion is at fault"
        )
    trips = "".join(f", in trip {trip}" for trip in found.trips)
    raise HloError(
        f"{message}\nthe first to differ is {describe(found.op)}{trips}: {found.difference}",
        op=found.op,
    )


if __name__ == "__main__":
    sys.exit(main())
