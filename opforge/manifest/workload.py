"""OPFORGE_RECORD: a test list with a row for each class of problem, set of kernels and form of a program's calls.

A row is written when a plan is made, so a repeated call pays nothing.
"""

import csv
import io
import os
import shlex
import warnings
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from opforge.errors import ArgumentError
from opforge.generator import Definition, Option, Plan, Tensor
from opforge.generator.contract import declared_operands
from opforge.manifest.call import LAUNCH_KEYWORDS, Call
from opforge.manifest.call_text import call_from_text, call_text
from opforge.manifest.cells import as_text, csv_line
from opforge.manifest.files import open_locked, replace_file

VARIABLE = "OPFORGE_RECORD"
CLASS, KERNELS, CALL = "class", "kernels", "call"
_FIRST, _LAST = ["operation"], [CLASS, KERNELS, CALL]

# The program may change its folder, and the name that it was started with must go on meaning one file.
_AT_START = {name: Path(name).absolute() for name in [os.environ.get(VARIABLE)] if name}

_written: set[tuple[Path, Hashable]] = set()
_given_up: set[str] = set()


def is_recording(call: Call) -> bool:
    """The profiler's own arrays have a home, and are no part of a workload."""
    path = os.environ.get(VARIABLE)
    return bool(path) and path not in _given_up and call.arrays[call.lead.name].home is None


def record(call: Call, configuration: Any, plan: Plan) -> None:
    if not plan.launches:
        return
    name = os.environ[VARIABLE]
    row = _row(call, configuration, plan)
    key = _key(row, call.definition)
    try:
        path = _AT_START.get(name) or Path(name).absolute()
        if (path, key) not in _written:
            _append(path, row, call.definition)
            _written.add((path, key))
    except (OSError, ValueError, csv.Error) as error:
        _given_up.add(name)
        warnings.warn(
            f"{VARIABLE} names {name}, which cannot be added to, so calls go unrecorded: {error}", stacklevel=1
        )


def kernels_from_text(text: str) -> tuple[tuple[str, str], ...]:
    """The configuration and entry of each."""
    try:
        parts = [word.rpartition("/") for word in shlex.split(text.removeprefix("'") if text.count("'") % 2 else text)]
    except ValueError as error:
        raise ArgumentError(f"{KERNELS} is {text!r}: {error}") from None
    if not all(configuration and entry for configuration, _, entry in parts):
        raise ArgumentError(f"{KERNELS} is {text!r}; write each as configuration/entry, with spaces between")
    return tuple((configuration, entry) for configuration, _, entry in parts)


def _row(call: Call, configuration: Any, plan: Plan) -> dict[str, str]:
    definition = call.definition
    problem = call.problem()
    arguments = {name: value for name, value in call.described().items() if name not in LAUNCH_KEYWORDS}
    return {
        "operation": definition.name,
        **{name: str(value) for name, value in definition.flag_values(problem).items()},
        CLASS: definition.problem_class(problem),
        KERNELS: shlex.join(f"{configuration}/{launch.entry.name}" for launch in plan.launches),
        CALL: call_text(arguments),
    }


def _key(row: Mapping[str, str], definition: Definition) -> Hashable:
    cells = tuple(as_text(row[column] or "") for column in ("operation", CLASS, KERNELS))
    return cells, _form(row[CALL] or "", definition) if row["operation"] == definition.name else None


def _form(text: str, definition: Definition) -> str:
    """What an export needs a call of its own for: the inputs' types and ranks, and the options."""
    try:
        given = call_from_text(text)
    except ArgumentError:
        return ""
    traits: list[Any] = []
    for operand in declared_operands(definition) or ():
        value = given.get(operand.name)
        if isinstance(operand, Option):
            traits.append(operand.default if value is None else value)
        elif isinstance(value, Tensor) and operand.name not in definition.outputs:
            traits.append((operand.name, value.element.name, len(value.shape)))
    return repr(traits)


def _append(path: Path, row: dict[str, str], definition: Definition) -> None:
    if path.exists() and not path.is_file():
        raise ValueError("it is not a regular file")
    with open_locked(path) as file:
        text = path.read_text(encoding="utf-8-sig")
        reader = csv.DictReader(io.StringIO(text))
        rows = list(reader)
        columns = list(reader.fieldnames or ())
        if columns and not {*_FIRST, *_LAST} <= set(columns):
            raise ValueError("it holds something other than recorded calls")
        if _key(row, definition) in (_key(each, definition) for each in rows):
            return
        if row.keys() <= set(columns) and text.endswith("\n"):
            _write_whole(file, csv_line([row.get(column) for column in columns]))
            return
        # Each family brings columns of its own.
        flags = [column for column in dict.fromkeys([*columns, *row]) if column not in _FIRST + _LAST]
        columns = _FIRST + flags + _LAST
        lines: list[list[Any]] = [columns, *([each.get(column) for column in columns] for each in (*rows, row))]
        replace_file(path, "".join(map(csv_line, lines)).encode())


def _write_whole(file: io.FileIO, line: str) -> None:
    end = file.seek(0, os.SEEK_END)
    data = line.encode()
    if file.write(data) != len(data):
        file.truncate(end)
        raise OSError("the disk is full")
