"""`opforge.benchmark`: the profiler's verifier and timer, for any Python callables."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice, product
from numbers import Real
from typing import Any

import numpy as np

from opforge.errors import ArgumentError, ArgumentTypeError, unknown_name
from opforge.manifest.patterns import split_patterns
from opforge.profiler.callables.checking import Closeness
from opforge.profiler.callables.contest import Contest
from opforge.profiler.result_list import Results
from opforge.profiler.space import MOST_JOBS
from opforge.profiler.timing import Schedule

Problem = Mapping[str, Any]
_SEVERAL = (list, tuple, range, np.ndarray)
_LONGEST_DURATION_MS = 600_000


def benchmark(
    candidates: Mapping[str, Callable[..., Any]],
    inputs: Callable[..., Any],
    problems: Mapping[str, Any] | Iterable[Problem] | None = None,
    *,
    reference: Callable[..., Any] | str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    bytes: Callable[..., int | tuple[int, int]] | None = None,
    name: str = "benchmark",
    cache: str | Sequence[str] = "cold",
    floor: bool = True,
    use_cuda_graphs: bool = True,
    profiling_duration: float = 10,
    tags: Mapping[str, str] | None = None,
) -> Results:
    """Verifies, then times, each candidate on each problem. Gives a list of dicts, which prints as a table.

    Args:
        candidates: Callables by name. Each gets copies of the inputs, and returns an array or a tuple of them.
        inputs: Takes a problem's keywords, and gives the candidates' arguments. Arrays are torch's, CuPy's or NumPy's.
        problems: The values of each keyword, of which all combinations run; or a list of dicts. Else one, with none.
        reference: A callable, or a candidate's name, whose result is the right one. Without it rows are not_verified.
        rtol: An element may be off by `atol + rtol * abs(right)`. The default suits the result's type.
        atol: The default is `rtol` times the reference's median magnitude.
        bytes: Takes a problem's keywords, and gives the bytes that must move, or (read, written). Else the arrays'.
        name: The rows' operation, which keeps benchmarks apart in a report.
        cache: "cold", which rotates through three times L2, "warm", or both.
        floor: Whether to time a plain copy of the same bytes too.
        use_cuda_graphs: Whether to time replays of a graph. Without one, Python's cost counts.
        profiling_duration: Milliseconds to time each row for.
        tags: Labels of your own, which each row carries.
    """
    _check_candidates(candidates)
    listed = _listed(problems)
    _require_keywords("inputs", inputs, listed)
    if bytes is not None:
        _require_keywords("bytes", bytes, listed)
    if not isinstance(name, str) or not isinstance(tags, Mapping | None):
        raise ArgumentTypeError(f"name is {name!r} and tags {tags!r}; pass a string and a dict")
    duration_ms = _amount("profiling_duration", profiling_duration, _LONGEST_DURATION_MS)
    contest = Contest(
        name=name,
        candidates=candidates,
        inputs=inputs,
        reference=_reference(reference, candidates),
        closeness=Closeness(*(None if v is None else _amount(k, v) for k, v in (("rtol", rtol), ("atol", atol)))),
        count_bytes=bytes,
        caches=_caches(cache),
        schedule=Schedule(duration_ms=duration_ms, use_graphs=bool(use_cuda_graphs)),
        measures_floor=floor,
        tags={str(key): str(value) for key, value in (tags or {}).items()},
    )
    return Results.of(row for number, problem in enumerate(listed, 1) for row in contest.rows(number, problem))


def _check_candidates(candidates: Any) -> None:
    if not isinstance(candidates, Mapping):
        raise ArgumentTypeError(f"candidates is of type {type(candidates).__name__}; pass a dict of callables by name")
    if not candidates:
        raise ArgumentError("there are no candidates; pass a dict of callables by name")
    for name, candidate in candidates.items():
        if not isinstance(name, str) or not callable(candidate):
            raise ArgumentTypeError(f"candidates has {name!r}: {candidate!r:.80}; each must be a string and a callable")


def _reference(reference: Any, candidates: Mapping[str, Callable[..., Any]]) -> Callable[..., Any] | None:
    if isinstance(reference, str):
        if reference not in candidates:
            raise unknown_name("candidate", reference, candidates)
        return candidates[reference]
    if reference is not None and not callable(reference):
        raise ArgumentTypeError(
            f"reference is of type {type(reference).__name__}; pass a callable or a candidate's name"
        )
    return reference


def _listed(problems: Any) -> list[Problem]:
    if problems is None:
        return [{}]
    if isinstance(problems, Mapping):
        axes = [values if isinstance(values, _SEVERAL) else [values] for values in problems.values()]
        _require_few(math.prod(map(len, axes)))
        problems = [dict(zip(problems, values, strict=True)) for values in product(*axes)]
    listed = list(islice(problems, MOST_JOBS + 1)) if np.iterable(problems) else [problems]
    _require_few(len(listed))
    if not all(isinstance(problem, Mapping) and all(isinstance(key, str) for key in problem) for problem in listed):
        raise ArgumentTypeError("problems must be a dict of each keyword's values, or a list of dicts of keywords")
    return listed


def _require_few(count: int) -> None:
    if not 0 < count <= MOST_JOBS:
        raise ArgumentError(f"there are {'no' if not count else 'too many'} problems; pass 1 to {MOST_JOBS:,}")


def _require_keywords(name: str, function: Any, problems: Sequence[Problem]) -> None:
    if not callable(function):
        raise ArgumentTypeError(f"{name} is of type {type(function).__name__}; pass a function of a problem's keywords")
    signature = inspect.signature(function)
    for problem in problems:
        try:
            signature.bind(**problem)
        except TypeError as error:
            raise ArgumentTypeError(f"{name}{signature} does not take the problem {dict(problem)}: {error}") from None


def _amount(name: str, value: Any, most: float = math.inf) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= most:
        raise ArgumentError(f"{name} is {value!r}; pass a number from 0{'' if math.isinf(most) else f' to {most:,}'}")
    return float(value)


def _caches(cache: Any) -> list[str]:
    words = split_patterns(cache.lower()) if isinstance(cache, str) else list(cache) if np.iterable(cache) else []
    if not words or not all(word in ("cold", "warm") for word in words):
        raise ArgumentError(f'cache is {cache!r}; pass "cold", "warm" or both')
    return list(dict.fromkeys(words))
