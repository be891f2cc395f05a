"""The flags of `profile` and `tune`, and the sweep that they describe."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from opforge.cli import notice
from opforge.cli import options as shared
from opforge.cli.cutlass_flags import element_names, translate_distribution, translate_providers
from opforge.cli.options import Amount, boolean
from opforge.errors import ArgumentError
from opforge.manifest.operation import Operation, definition_of
from opforge.manifest.patterns import split_patterns
from opforge.profiler.bench import Settings
from opforge.profiler.gemm import has_types
from opforge.profiler.inputs import Distribution
from opforge.profiler.providers import MODULES, provider_names, require_provider
from opforge.profiler.request import DEFAULT, Candidates, Outputs, Request
from opforge.profiler.space import (
    Job,
    NothingToRunError,
    Shard,
    as_flags_where_alike,
    make_jobs,
    require_configurations,
    select_configurations,
    torchrun_ranks,
)
from opforge.profiler.timing import MOST_LAUNCHES, Schedule
from opforge.profiler.verify import Leniency
from opforge.runtime.device import host_is_forced, why_no_gpu

_COUNT = click.IntRange(0, 10**7)


def _option(name: str, kind: Any, default: Any, help_text: str) -> Any:
    return click.option(name, type=kind, default=default, show_default=True, help=help_text)


sweep_options = shared.stack(
    shared.selection_options,
    click.option("--accumulator-type", metavar="TYPES", help="Take only split-K reductions that add in these types."),
    click.option("--output-type", metavar="TYPES", help="Take only split-K reductions that write these types."),
    shared.patterns("--configs", "Configurations to take; else all. `default` is the one chosen with no tuning."),
    shared.testlist_option,
    _option("--providers", str, "opforge", f"Any of {', '.join(MODULES)}, and those that plugins register."),
    _option("--cache", str, "cold", "cold rotates through 3 times L2; warm reuses one buffer. Or both."),
    click.option(
        "--pdl",
        metavar="[LIST]",
        is_flag=False,
        flag_value="true",
        help="Programmatic dependent launch: true, false, or both. Else where supported.",
    ),
    _option(
        "--mode", click.Choice(["profile", "dry_run", "enumerate", "trace"], False), "profile", "trace launches once."
    ),
    click.option("--device", help="A GPU's number, or host for the emulator."),
    click.option("--devices", help="GPU numbers, or all, to share the sweep among."),
    click.option(
        "--shard", metavar="I/N", help="Run every Nth problem, from I = 0. Automatic under torchrun and Slurm arrays."
    ),
    boolean("--device-info", False, "Describe the devices, and stop."),
    _option("--warmup-iterations", _COUNT, 10, "Launches before timing, at least."),
    _option("--profiling-iterations", _COUNT, 0, "Launches to time, at least; 0 goes by --profiling-duration."),
    _option("--profiling-duration", Amount(600_000), 10, "Milliseconds to time each row for."),
    _option("--min-iterations", _COUNT, 10, "Launches to time, at least, when going by duration."),
    _option("--row-timeout", Amount(), 900, "Seconds after which a row counts as hung, and failed."),
    boolean("--in-process", False, "Run with no worker process. A fault then ends the sweep, and no row times out."),
    _option("--sleep-duration", Amount(600_000), 0, "Milliseconds to rest before each row."),
    _option(
        "--workspace-count",
        click.IntRange(0, MOST_LAUNCHES),
        0,
        "Buffer copies to rotate through; 0 goes by L2's size.",
    ),
    _option("--llc-capacity", _COUNT, 0, "L2's size in KiB; 0 asks the device."),
    boolean("--use-cuda-graphs", True, "Time graph replays. Without them, Python's cost counts."),
    boolean("--profiling-enabled", True, "Time each row."),
    boolean("--floor", True, "Time a plain copy of each problem's bytes too."),
    boolean("--verification-enabled", True, "Verify each row first."),
    _option("--epsilon", Amount(), 0, "Also accept this relative error. 0 holds to the operation's contract."),
    _option("--nonzero-floor", Amount(), 1 / 256, "With --epsilon, smaller results count as this large."),
    _option(
        "--dist",
        str,
        "uniform,min:-4,max:4",
        "Or gaussian,mean:0,stddev:4, or sequential,start:0,delta:4, each with scale:N; or identity.",
    ),
    _option("--seed", click.IntRange(min=0), 2019, "For the inputs."),
    _option("--save-workspace", click.Choice(["never", "incorrect", "always"], False), "never", "Keep arrays as .npz."),
    click.option("--output", metavar="BASE", help="Write BASE.<kind>.csv."),
    click.option("--junit-output", metavar="BASE", help="Write BASE.<kind>.junit.xml."),
    click.option(
        "--json", "json_path", type=Path, metavar="FILE", help="Write JSON Lines, for compare, report and --resume."
    ),
    click.option("--report", type=Path, metavar="FILE.html", help="Write the page that `opforge report` makes."),
    boolean("--append", False, "Add to the CSV and JSON files."),
    boolean("--resume", False, "Skip the rows that the --json file already has."),
    click.option("--tags", metavar="COL:VAL,...", default="", help="Leading columns of your own."),
    boolean("--verbose", None, "Print a table for each problem, in place of a line. If false, print nothing."),
    boolean("--print-kernel-before-running", False, "Name each row as it starts, to find one that hangs."),
    _option("--top", click.IntRange(min=0), None, "Print those tables, with this many configurations; 0 for all."),
)


def read_request(options: dict[str, Any]) -> Request:
    if options["device"] is not None and options["devices"] is not None:
        raise ArgumentError("pass --device or --devices, not both")
    if options["resume"] and not options["json_path"]:
        raise ArgumentError("--resume needs the --json file of the sweep to go on with")
    candidates = Candidates(
        providers=_words("--providers", translate_providers(options["providers"]), provider_names()),
        configurations=tuple(options["configs"]),
        caches=_words("--cache", options["cache"], ("cold", "warm")),
        pdl=_booleans("--pdl", options["pdl"]) if options["pdl"] is not None else (),
        tags=_tags(options["tags"]),
    )
    for provider in candidates.providers:
        require_provider(provider)
    cases = shared.selected_cases(options, partial(_of_types, options=options))
    flags = shared.problem_flags(options)
    jobs = as_flags_where_alike(make_jobs(cases, flags))
    launched = torchrun_ranks()
    # Under torchrun, a sweep of nothing but collectives runs on all ranks together; any other is shared out.
    together = bool(launched and launched.ranks > 1 and all(definition_of(job.operation).per_rank for job in jobs))
    shard = Shard.parse(options["shard"]) if options["shard"] else Shard.from_environment(together)
    if launched and together:
        if options["devices"] or flags.get("ranks", str(launched.ranks)) != str(launched.ranks):
            raise ArgumentError(
                f"collectives run on torchrun's {launched.ranks} ranks; leave out --ranks and --devices"
            )
        jobs = _with_ranks(make_jobs(cases, flags | {"ranks": str(launched.ranks)}), launched.ranks)
        shard = replace(shard, local_rank=launched.local_rank)
    settings = replace(_settings(options), on_real_ranks=together)
    _check_configurations(list(dict.fromkeys(job.operation for job in jobs)), options["configs"])
    return Request(
        jobs[shard.index :: shard.count],
        candidates,
        settings,
        Outputs(*(options[name] for name in ("json_path", "output", "junit_output", "report", "append", "resume"))),
        shard,
        in_process=options["in_process"],
        row_seconds=options["row_timeout"],
        reports=not (launched and together and launched.rank),
    )


def devices_of(options: dict[str, Any], request: Request) -> list[int | None]:
    named = options["device"] if options["devices"] is None else options["devices"]
    if options["device_info"] and named is None and not (host_is_forced() or why_no_gpu()):
        named = "all"
    return shared.device_ordinals(named, request.shard.local_rank)


def _of_types(operations: list[Operation], options: dict[str, Any]) -> list[Operation]:
    accumulators = element_names(options["accumulator_type"])
    outputs = element_names(options["output_type"])
    if not (accumulators or outputs):
        return operations
    kept = [operation for operation in operations if has_types(operation, accumulators, outputs)]
    if not kept:
        raise NothingToRunError("no selected operation is a split-K reduction of that accumulator and output type")
    return kept


def _with_ranks(jobs: list[Job], ranks: int) -> list[Job]:
    kept = [job for job in jobs if job.arguments["ranks"] == ranks]
    if len(kept) < len(jobs):
        notice(f"{len(jobs) - len(kept)} of {len(jobs)} problems are left out, as they are not for {ranks} ranks")
    return kept


def _check_configurations(operations: list[Operation], patterns: list[str]) -> None:
    require_configurations(operations, [pattern for pattern in patterns if pattern != DEFAULT])
    if DEFAULT in patterns:
        return
    if unmatched := [operation for operation in operations if not select_configurations(operation, patterns)]:
        notice(
            f"--configs matches nothing in {len(unmatched)} of {len(operations)} operations, "
            f"such as {unmatched[0].name}"
        )


def _settings(options: dict[str, Any]) -> Settings:
    traces = options["mode"] == "trace"
    return Settings(
        schedule=Schedule(
            warmup_iterations=options["warmup_iterations"],
            iterations=options["profiling_iterations"],
            duration_ms=options["profiling_duration"],
            min_iterations=options["min_iterations"],
            sleep_ms=options["sleep_duration"],
            workspace_count=options["workspace_count"],
            llc_bytes=options["llc_capacity"] << 10,
            use_graphs=options["use_cuda_graphs"],
        ),
        distribution=Distribution.parse(translate_distribution(options["dist"])),
        leniency=Leniency(options["epsilon"], options["nonzero_floor"]),
        seed=options["seed"],
        verify=options["verification_enabled"] and not traces,
        profile=options["profiling_enabled"] and not traces,
        floor=options["floor"],
        save_workspace=options["save_workspace"],
        save_prefix=f"{options['output']}." if options["output"] else "",
    )


def _words(flag: str, text: str, known: Sequence[str]) -> tuple[str, ...]:
    words = split_patterns(text.lower())
    if not words or not set(words) <= set(known):
        raise ArgumentError(f"{flag} is {text!r}; use any of {', '.join(known)}")
    return tuple(dict.fromkeys(words))


def _booleans(flag: str, text: str) -> tuple[bool, ...]:
    truths = ("true", "on", "1")
    return tuple(dict.fromkeys(word in truths for word in _words(flag, text, (*truths, "false", "off", "0"))))


def _tags(text: str | dict[str, str]) -> dict[str, str]:
    if isinstance(text, dict):
        return text
    tags: dict[str, str] = {}
    for tag in split_patterns(text):
        name, colon, value = tag.partition(":")
        if not (name and colon) or name in tags:
            raise ArgumentError(f"--tags has {tag!r}; write column:value, each column once")
        tags[name] = value
    return tags
