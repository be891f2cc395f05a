"""Which operations run on which problems."""

import cmath
import os
import re
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from functools import cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

from opforge.errors import ArgumentError, ArgumentTypeError, OpforgeError, nearest
from opforge.generator import Definition, Flag
from opforge.manifest.call_text import call_from_text
from opforge.manifest.operation import Operation, definition_of
from opforge.manifest.patterns import matches, matching
from opforge.manifest.registry import MANIFEST, families

MOST_JOBS = 100_000
MOST_PATTERNS = 10_000
_LARGEST = 2**62
RECORDED_CALL = "recorded call"
"""A job's argument that gives its exact call, in place of the one that its flags describe."""


class NothingToRunError(OpforgeError):
    """A selection that matches nothing."""


def arguments_text(arguments: dict[str, Any]) -> str:
    words = [f"{name}={value}" for name, value in arguments.items() if value != "none" and name != RECORDED_CALL]
    if RECORDED_CALL in arguments:
        words.append(f"(recorded call {zlib.crc32(str(arguments[RECORDED_CALL]).encode()):08x})")
    return " ".join(words)


def example_call(definition: Definition, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    if RECORDED_CALL in arguments:
        return call_from_text(arguments[RECORDED_CALL])
    # JSON has no complex numbers, so rows hold them as text.
    return definition.example(
        **{
            name: complex(value) if isinstance(value, str) and re.fullmatch(r"[-+\d.e]+j", value) else value
            for name, value in arguments.items()
        }
    )


class Job(NamedTuple):
    problem: int
    operation: Operation
    arguments: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.operation.name} at {arguments_text(self.arguments)}"

    @property
    def call(self) -> Mapping[str, Any]:
        return example_call(definition_of(self.operation), self.arguments)

    def checked(self) -> Any:
        """The family's problem."""
        return definition_of(self.operation).problem(**self.call)


def why_invalid(job: Job) -> str | None:
    try:
        job.checked()
    except (ArgumentError, ArgumentTypeError) as error:
        return str(error)
    return None


def as_flags_where_alike(jobs: Iterable[Job]) -> list[Job]:
    """Without their recorded calls, where the flags say as much: such rows compare with those of any other sweep."""
    distinct: dict[Hashable, Job] = {}
    for job in map(_as_flags_if_alike, jobs):
        distinct.setdefault((job.operation, *job.arguments.items()), job)
    return list(distinct.values())


def _as_flags_if_alike(job: Job) -> Job:
    if RECORDED_CALL not in job.arguments:
        return job
    plain = job._replace(arguments={name: value for name, value in job.arguments.items() if name != RECORDED_CALL})
    if why_invalid(job) or why_invalid(plain):
        return job
    recorded, from_flags = job.checked(), plain.checked()
    problem_class = definition_of(job.operation).problem_class
    is_alike = recorded.tensors == from_flags.tensors and problem_class(recorded) == problem_class(from_flags)
    return plain if is_alike else job


@dataclass(frozen=True)
class Steps:
    """A range of values, which can be counted without being listed."""

    start: Decimal
    step: Decimal
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[int | float]:
        return (_plain(self.start + index * self.step) for index in range(self.count))


Values = tuple[Any, ...] | Steps


class Case(NamedTuple):
    """Operations of one kind, and the arguments that are fixed for them."""

    operations: list[Operation]
    fixed: Mapping[str, Values]
    kernels: tuple[tuple[str, str], ...] = ()
    """The configuration and entry of each that a recorded call ran."""

    @property
    def key(self) -> Hashable:
        """Equal for cases that give the same jobs."""
        return tuple(self.operations), frozenset(self.fixed.items())


def distinct_patterns(patterns: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(patterns))
    if len(distinct) > MOST_PATTERNS:
        raise ArgumentError(f"there are {len(distinct):,} different patterns; the limit is {MOST_PATTERNS:,}")
    return distinct


def select_operations(
    patterns: Sequence[str],
    ignored: Sequence[str] = (),
    kind: str | None = None,
    *,
    core_only: bool = False,
    among: Sequence[Operation] = (),
) -> list[Operation]:
    """With no patterns, every operation, or only the core ones. Those of `among` count as listed."""
    if kind is not None and kind.lower() not in families():
        raise ArgumentError(f"--operation is {kind!r}; the kinds are {', '.join(families())}")
    whole_names = [pattern.lower() for pattern in patterns if "*" not in pattern and "," not in pattern]
    found = [*MANIFEST.find(",".join(["*", *whole_names])), *among]
    known = {op.name: op for op in found if kind is None or op.kind == kind.lower()}
    for pattern in patterns:
        if not any(matching(known, pattern)):
            raise NothingToRunError(f"no operation matches {pattern[:200]!r}; nearest: {nearest(pattern[:200], known)}")
    if patterns:
        taken = _matching_any(known, patterns)
    else:
        taken = {name for name, operation in known.items() if not core_only or _is_core(operation, kind)}
    taken -= _matching_any(taken, ignored)
    if not taken:
        raise NothingToRunError("--ignore-kernels leaves no operation")
    return [operation for name, operation in known.items() if name in taken]


def _matching_any(names: Iterable[str], patterns: Sequence[str]) -> set[str]:
    unmatched = set(names)
    matched: set[str] = set()
    for pattern in patterns:
        found = set(matching(unmatched, pattern))
        matched |= found
        unmatched -= found
    return matched


def _is_core(operation: Operation, kind: str | None) -> bool:
    """Collectives come only when asked for, since their ranks multiply the memory that a sweep's sizes take."""
    definition = definition_of(operation)
    return definition.core and (kind is not None or not definition.per_rank)


def select_configurations(operation: Operation, patterns: Sequence[str]) -> list[Any]:
    """A whole name stands for that configuration alone, since one name may begin another."""
    names = {str(configuration) for configuration in operation.configurations}
    partial = [pattern for pattern in patterns if pattern not in names]
    return [c for c in operation.configurations if not patterns or str(c) in patterns or matches(str(c), partial)]


def require_configurations(operations: Sequence[Operation], patterns: Sequence[str]) -> None:
    names = {str(configuration) for operation in operations for configuration in operation.configurations}
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            raise NothingToRunError(
                f"no configuration matches {pattern!r}; nearest: {nearest(pattern[:200], sorted(names))}"
            )


def parse_values(flag: Flag, text: str) -> list[Any]:
    """A comma-separated list of values and ranges."""
    values: list[Any] = []
    for item in text.split(","):
        values += parse_range(flag, item)
        if len(values) > MOST_JOBS:
            raise ArgumentError(f"{flag.name} has more than {MOST_JOBS:,} values, which is the limit")
    return list(dict.fromkeys(values))


def parse_range(flag: Flag, text: str) -> Values:
    """One v, start:end, start:end:step or start:end:xfactor, the end included."""
    item = text.strip().lower()
    if isinstance(flag.values, tuple):
        if item not in flag.values:
            raise ArgumentError(f"{flag.name} is {item!r}; use {', '.join(flag.values)}")
        return (item,)
    if flag.values is complex and item.endswith(("j", "j)")):
        return (_parse_complex(flag, item),)
    if ":x" in item:
        return _geometric_range(flag, item)
    bounds = [_parse_number(flag, part, item) for part in item.split(":")]
    if len(bounds) == 1:
        return (_plain(bounds[0]),)
    start, end, step = (*bounds, Decimal(1))[:3]
    if len(bounds) > 3 or step <= 0 or end < start:
        raise ArgumentError(f"{flag.name} has the range {item!r}; write start:end or start:end:step, going up")
    if end - start >= step * MOST_JOBS:
        raise ArgumentError(f"{flag.name}={item} has more than {MOST_JOBS:,} values, which is the limit")
    return Steps(start, step, int((end - start) / step) + 1)


def _geometric_range(flag: Flag, item: str) -> Values:
    ends, _, factor_text = item.partition(":x")
    bounds = [_parse_number(flag, part, item) for part in ends.split(":")]
    factor = _parse_number(replace(flag, values=float), factor_text, item)
    if len(bounds) != 2 or not 0 < bounds[0] <= bounds[1] or factor <= 1:
        raise ArgumentError(f"{flag.name} has the range {item!r}; write start:end:xfactor, going up from above 0")
    value, end = bounds
    values: list[int | float] = []
    while value <= end:
        if len(values) == MOST_JOBS:
            raise ArgumentError(f"{flag.name}={item} has more than {MOST_JOBS:,} values, which is the limit")
        values.append(round(value) if flag.values is int else _plain(value))
        value *= factor
    return tuple(dict.fromkeys(values))


def _parse_number(flag: Flag, text: str, item: str) -> Decimal:
    try:
        number = Decimal(text)
        if flag.values is int and 0 <= number <= _LARGEST and number == number.to_integral_value():
            return number
        if flag.values is not int and number.is_finite() and abs(number.adjusted()) < 308:
            return number
    except InvalidOperation:
        pass
    expected = "a whole number from 0 to 2^62" if flag.values is int else "a finite number"
    raise ArgumentError(f"{flag.name} is {item!r}; each value must be {expected}")


def _parse_complex(flag: Flag, item: str) -> Any:
    try:
        if cmath.isfinite(number := complex(item)):
            return f"{number.real}{number.imag:+}j" if number.imag else _plain(Decimal(repr(number.real)))
    except ValueError:
        pass
    raise ArgumentError(f"{flag.name} is {item!r}; write a complex number as 1.5-2j")


def _plain(number: Decimal) -> int | float:
    return int(number) if number == number.to_integral_value() and abs(number) <= _LARGEST else float(number)


def make_jobs(cases: Sequence[Case], given: Mapping[str, str]) -> list[Job]:
    """The flags in `given`, or their defaults, fill in what each case leaves open."""
    kinds = {operations[0].kind for operations, *_ in cases}
    for name in given.keys() - {flag.name for kind in kinds for flag in families()[kind].flags}:
        raise ArgumentError(f"--{name} is not an argument of {' or '.join(sorted(kinds))} operations")
    from_flags = {
        kind: {
            flag.name: tuple(parse_values(flag, given.get(flag.name, flag.default))) for flag in families()[kind].flags
        }
        for kind in kinds
    }
    axes: list[dict[str, Values]] = [{**from_flags[operations[0].kind], **fixed} for operations, fixed, _ in cases]
    count = sum(
        len(operations) * prod(map(len, axis.values())) for (operations, *_), axis in zip(cases, axes, strict=True)
    )
    if count > MOST_JOBS:
        raise ArgumentError(f"the sweep has {count:,} pairs of operation and problem; the limit is {MOST_JOBS:,}")
    numbers: dict[tuple[Any, ...], int] = {}
    jobs: dict[tuple[Any, ...], Job] = {}
    for (operations, *_), axis in zip(cases, axes, strict=True):
        for values in product(*axis.values()):
            number = numbers.setdefault((operations[0].kind, *values), len(numbers) + 1)
            for operation in operations:
                jobs[operation.name, number] = Job(number, operation, dict(zip(axis, values, strict=True)))
    return list(jobs.values())


def by_kind(operations: Sequence[Operation]) -> Iterator[Case]:
    for kind in dict.fromkeys(operation.kind for operation in operations):
        yield Case([operation for operation in operations if operation.kind == kind], {})


@cache
def default_arguments(kind: str) -> dict[str, Any]:
    return {flag.name: parse_values(flag, flag.default)[0] for flag in families()[kind].flags}


class Ranks(NamedTuple):
    rank: int
    ranks: int
    local_rank: int


def torchrun_ranks() -> Ranks | None:
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK"
    return Ranks(*map(_variable, names)) if set(names) <= os.environ.keys() else None


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1
    automatic: bool = False
    local_rank: int | None = None

    @staticmethod
    def parse(text: str) -> "Shard":
        index, _, count = text.partition("/")
        if not (index.isdecimal() and count.isdecimal() and len(text) < 20 and int(index) < int(count)):
            raise ArgumentError(f"--shard is {text!r}; write I/N, with I from 0 to N - 1")
        return Shard(int(index), int(count))

    @staticmethod
    def from_environment(ranks_work_together: bool = False) -> "Shard":
        """The task of a Slurm array, split again among the ranks of torchrun."""
        index, count, local_rank = 0, 1, None
        if "SLURM_ARRAY_TASK_ID" in os.environ:
            task, count = _variable("SLURM_ARRAY_TASK_ID"), _variable("SLURM_ARRAY_TASK_COUNT")
            first, step = _variable("SLURM_ARRAY_TASK_MIN", 0), _variable("SLURM_ARRAY_TASK_STEP", 1) or 1
            last = first + (count - 1) * step
            if _variable("SLURM_ARRAY_TASK_MAX", last) != last:
                raise ArgumentError("this Slurm array's task numbers are not evenly spaced; pass --shard=I/N")
            index = (task - first) // step
        if launched := torchrun_ranks():
            local_rank = launched.local_rank
            if not ranks_work_together:
                index, count = index * launched.ranks + launched.rank, count * launched.ranks
        if not 0 <= index < count:
            raise ArgumentError(f"the environment makes this shard {index} of {count}; pass --shard=I/N")
        return Shard(index, count, count > 1, local_rank)

    @property
    def suffix(self) -> str:
        """Keeps apart the files of shards that were started with one command line."""
        return f".shard{self.index}" if self.automatic else ""


def _variable(name: str, default: int | None = None) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise ArgumentError(f"{name} is {text}, so the shard is unknown; pass --shard=I/N")
    return int(text)
