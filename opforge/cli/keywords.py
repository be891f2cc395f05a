"""`opforge.profile`: the command's flags as keywords, read by the command's own parser."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import click

from opforge.cli.options import ProblemCommand
from opforge.cli.screen import Screen
from opforge.cli.sweep_options import devices_of, read_request, sweep_options
from opforge.errors import ArgumentError, ArgumentTypeError
from opforge.manifest.operation import Operation
from opforge.profiler import session
from opforge.profiler.result_list import Results
from opforge.runtime.device import open_device


def profile(kernels: str | Operation | Iterable[str | Operation] | None = None, **flags: Any) -> Results:
    """Runs `opforge profile`, and gives its rows: a list of dicts, which prints as the command's tables.

    A wrong result or a failed launch is a row that says so. Nothing is printed unless `verbose` or `top` is given.

    Args:
        kernels: Patterns, as for `opforge.find`, or operations. Else the core ones.
        flags: Any of the command's, with underscores, as in `m=[16, 64], n="1024:8192:x2", configs="default"`.
            A list or a range gives several values, and `tags` may be a dict.
    """
    tags = flags.pop("tags") if isinstance(flags.get("tags"), Mapping) else None  # Their values may hold commas.
    options = _parsed({"kernels": kernels, **flags})
    if tags:
        options["tags"] = {str(column): str(cell) for column, cell in tags.items()}
    request = read_request(options)
    ordinals = devices_of(options, request)
    if options["mode"] in ("dry_run", "enumerate") or not request.jobs:
        return Results.of(request.rows(open_device(ordinals[0]).target))
    if options["verbose"] is None and options["top"] is None:
        options["verbose"] = False
    with Screen(options, request, keep=lambda row: None) as screen:
        return Results.of(session.run(request, ordinals, screen))


def _parsed(flags: Mapping[str, Any]) -> dict[str, Any]:
    command = click.command(cls=ProblemCommand, add_help_option=False)(sweep_options(lambda: None))
    try:
        options = command.make_context("profile", list(_arguments(flags))).params
    except click.NoSuchOption as error:
        nearest = ", ".join(map(_keyword, error.possibilities or ()))
        hint = f"; nearest: {nearest}" if nearest else ""
        raise ArgumentTypeError(f"profile has no keyword {_keyword(error.option_name)}{hint}") from None
    except click.UsageError as error:
        raise ArgumentError(error.format_message()) from None
    if options["device_info"]:
        raise ArgumentError("device_info is for the command; here, each row's environment describes its device")
    return options


def _arguments(flags: Mapping[str, Any]) -> Iterator[str]:
    for name, value in flags.items():
        if value is None:
            continue
        if isinstance(value, range) and value and value.step > 0:  # It may be too long to list.
            value = f"{value.start}:{value[-1]}:{value.step}" if name not in ("devices", "device") else list(value)
        is_single = isinstance(value, str | os.PathLike) or not isinstance(value, Iterable)
        texts = [each.name if isinstance(each, Operation) else str(each) for each in ([value] if is_single else value)]
        if name in ("plugin", "plugins"):
            yield from (f"--plugin={text}" for text in texts)
        else:
            yield f"--{name}={','.join(texts)}"


def _keyword(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")
