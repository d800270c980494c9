"""hlo-run: runs a module, and shows, saves or compares its results."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from hlo_dialect.analysis.devices import spread_of
from hlo_dialect.analysis.source_locations import source_location
from hlo_dialect.computations import entry
from hlo_dialect.errors import HloError, printable, require
from hlo_dialect.interpreters.budget import trips_so_far
from hlo_dialect.interpreters.devices.running import pinned, result_shape, spread_for
from hlo_dialect.interpreters.devices.shards import leading_dimension
from hlo_dialect.ops.checks import describe
from hlo_dialect.tools.checking.activity import activity, now_doing
from hlo_dialect.tools.checking.comparison import Tolerance
from hlo_dialect.tools.checking.divergence import Divergence, first_divergence
from hlo_dialect.tools.checking.nan_report import nan_report
from hlo_dialect.tools.checking.nan_trace import Bad
from hlo_dialect.tools.checking.partitions import Partition, whole_results
from hlo_dialect.tools.checking.result_names import result_names
from hlo_dialect.tools.checking.verdicts import (
    ROUNDING_EXPLAINS,
    judge,
    verdict_lines,
)
from hlo_dialect.tools.commands import cli
from hlo_dialect.tools.commands.inputs import arguments_for, settle_elided_constants
from hlo_dialect.tools.commands.pipeline import (
    add_pipeline_arguments,
    passes_of,
    run_pipeline,
    working_on,
)
from hlo_dialect.tools.commands.progress import showing_progress
from hlo_dialect.tools.engines import by_name as engines
from hlo_dialect.tools.engines.profiling import profile, profile_table
from hlo_dialect.tools.io.array_files import save_results
from hlo_dialect.tools.io.files import check_writable, read_module_source
from hlo_dialect.tools.reports.summaries import result_lines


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
    add(
        "--partition-of",
        type=cli.filled,
        metavar="WHOLE",
        help="run the module from before partitioning too, and fail if the results differ",
    )
    add("--join", action="store_true", help="give whole results, not a row for each device")
    add(
        "--trace-nan",
        action="store_true",
        help="find the instruction that made the first NaN in the results",
    )
    add("--trace-inf", action="store_true", help="the same for the first infinity")
    add("--profile", action="store_true", help="list the time by instruction")
    cli.add_limit_arguments(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run_command(make_parser(), _run, argv)


def _run(options: Namespace) -> int:
    _check_flags(options)
    passes = passes_of(options)
    source = read_module_source(options.file, options.module)
    with working_on(source, options) as module, cli.interruptible(options):
        settle_elided_constants(module, options)
        run_pipeline(module, passes, options, source.form)
        result = (_check_partition if options.partition_of else _run_module)(module, options)
    if options.output:
        save_results(options.output, result)
    return 0


def _run_module(module: ModuleOp, options: Namespace) -> Any:
    names, spread = result_names(module), spread_of(module)
    if options.join and spread.partitions > 1 and not spread.partitioner:
        # Even if no device needs another, the whole has a tile from each.
        pinned(module, spread)
    with showing_progress(_status):
        arguments = arguments_for(module, options)
        result, timings = _timed_run(module, arguments, options)
    shown = (
        whole_results(module, result, names)
        if options.join and leading_dimension(module)
        else result
    )
    traced = [
        bad
        for bad, is_asked in zip(Bad, (options.trace_nan, options.trace_inf), strict=True)
        if is_asked
    ]
    if not (options.output or options.compare_with or traced):
        _say(result_lines(shown, result_shape(entry(module)), names), options)
    for bad in traced:
        with showing_progress(_status):
            lines = nan_report(module, arguments, result, bad, **_limits(options))
        _say(lines, options)
    if options.compare_with:
        _compare(module, arguments, result, options)
    _say(timings, options)
    return shown


def _timed_run(
    module: ModuleOp, arguments: Sequence[Any], options: Namespace
) -> tuple[Any, Iterable[str]]:
    if not options.profile:
        return _loader(options.engine, options)(module)(*arguments), ()
    spread = spread_for(module, leading_dimension(module))
    require(not spread, "--profile times one device, and this module runs on several")
    result, times = profile(options.engine, module, arguments, **_limits(options))
    return result, profile_table(times)


def _limits(options: Namespace) -> dict[str, Any]:
    return {"max_steps": options.max_steps, "max_memory": options.max_memory}


def _loader(engine: str, options: Namespace) -> Callable[[ModuleOp], engines.Runner]:
    is_compared = bool(options.compare_with or options.partition_of)
    return engines.loader(engine, is_compared=is_compared, **_limits(options))


def _say(lines: Iterable[str], options: Namespace) -> None:
    for line in lines:
        print(line, file=sys.stderr if options.output == "-" else sys.stdout, flush=True)


def _check_flags(options: Namespace) -> None:
    cli.check_engines(options)
    cli.require_usage(
        not (options.profile and options.engine == "xla"),
        "--profile works with the native and reference engines",
    )
    for flag in ("compare_with", "trace_nan", "trace_inf", "profile", "random_constants"):
        cli.require_usage(
            not (options.partition_of and getattr(options, flag)),
            f"--partition-of does not go with --{flag.replace('_', '-')}",
        )
    if options.output:
        cli.require_usage(
            not options.output.endswith(".npy"),
            f"results are saved as an .npz, so {options.output} would not be what its name says",
        )
        check_writable(options.output)


def _status() -> str:
    trips = trips_so_far()
    return f"{activity()}: {trips:,} trips of loops" if trips else activity()


def _compare(module: ModuleOp, arguments: Sequence[Any], result: Any, options: Namespace) -> None:
    tolerance = Tolerance(options.abs_error_bound, options.rel_error_bound)
    loaders = [_loader(engine, options) for engine in (options.engine, options.compare_with)]
    sides = f"{options.engine} and {options.compare_with}"
    with showing_progress(_status), now_doing(f"running on the {options.compare_with} engine"):
        expected = loaders[1](module)(*arguments)
    with showing_progress():
        comparison, is_rounding = judge(module, arguments, (result, expected), tolerance)
    _say(verdict_lines(comparison, sides), options)
    if comparison.agrees:
        return
    lines, found = [f"{sides} disagree: {comparison.problem}"], None
    with showing_progress():
        try:
            found = first_divergence(module, arguments, loaders, tolerance)
        except HloError as error:
            lines.append(f"the first instruction to differ cannot be found: {error.message}")
        else:
            lines.append(_divergence_line(found))
    lines += [ROUNDING_EXPLAINS] * is_rounding
    raise HloError("\n".join(lines), op=found.op if found else None)


def _divergence_line(found: Divergence | None) -> str:
    if found is None:
        return "with every value kept as a result they agree, so a fusion is at fault"
    trips = "".join(f", in trip {trip}" for trip in found.trips)
    source = printable(f", from {place}") if (place := source_location(found.op.result)) else ""
    return f"the first to differ is {describe(found.op)}{trips}{source}: {found.difference}"


def _check_partition(module: ModuleOp, options: Namespace) -> Any:
    source = read_module_source(options.partition_of, None)
    load = _loader(options.engine, options)
    with showing_progress(_status):
        with working_on(source, options) as whole:
            settle_elided_constants(whole, options)
            require(
                spread_of(whole).partitioner,
                "{} is not a whole module with shardings",
                options.partition_of,
            )
            partition = Partition(whole, module)
            arguments = arguments_for(whole, options)
            expected = load(whole)(*arguments)
        pieces = load(partition.on_all_devices(module))(*partition.cut(arguments))
    joined = partition.join(pieces, expected)
    tolerance = Tolerance(options.abs_error_bound, options.rel_error_bound)
    with showing_progress():
        comparison, is_rounding = judge(whole, arguments, (joined.value, expected), tolerance)
    comparison = joined.with_devices(comparison)
    sides = "the partitioned module and the whole one"
    _say([*verdict_lines(comparison, sides), *partition.remarks()], options)
    if not comparison.agrees:
        lines = [f"{sides} disagree: {comparison.problem}", *[ROUNDING_EXPLAINS] * is_rounding]
        raise HloError("\n".join(lines))
    return joined.value


if __name__ == "__main__":
    sys.exit(main())
