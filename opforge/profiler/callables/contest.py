"""Each candidate on one problem: verified, timed, and verified again as it was timed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from opforge.errors import ArgumentError, OpforgeError, TooLargeError
from opforge.profiler import environment
from opforge.profiler.bench import enter_timing
from opforge.profiler.callables import arrays
from opforge.profiler.callables.checking import Closeness, have_same_bits, on_host, parts_of
from opforge.profiler.callables.draws import Draws, finish
from opforge.profiler.floor import Floors
from opforge.profiler.results import BENCHMARK, Row
from opforge.profiler.runners import libraries_on
from opforge.profiler.timing import Schedule, Timer, Trial, timer_for
from opforge.runtime.device import open_device

_NOTHING_FINITE = "the reference's result is all infinite or NaN, which verifies nothing"
_REPEATS = "inputs gives the same values each time, so a copy of an earlier result would pass too"
_STALE = "it may keep a result from an earlier call, or work on another stream"


class _WrongError(Exception):
    pass


@dataclass
class Contest:
    name: str
    candidates: Mapping[str, Callable[..., Any]]
    inputs: Callable[..., Any]
    reference: Callable[..., Any] | None
    closeness: Closeness
    count_bytes: Callable[..., Any] | None
    caches: Sequence[str]
    schedule: Schedule
    measures_floor: bool
    tags: dict[str, str]
    _floors: dict[int | None, Floors] = field(default_factory=dict)
    _broken_by: str = ""

    def rows(self, number: int, problem: Mapping[str, Any]) -> Iterator[Row]:
        arguments = {name: _stored(value) for name, value in problem.items()}
        settings = {"verification-enabled": self.reference is not None, "use-cuda-graphs": self.schedule.use_graphs}
        blank = Row(
            number, "", BENCHMARK, self.name, arguments, "", "", False, "host", tags=self.tags, settings=settings
        )
        draws, why_invalid = None, ""
        if not self._broken_by:
            try:
                draws = Draws(self.inputs, problem, self.reference, self.closeness)
                blank.device = open_device(arrays.gpu_of(draws.first)).target.name
            except Exception as error:
                why_invalid = f"inputs failed: {_said(error)}"
        for name in self.candidates:
            rows = [replace(blank, provider=name, cache=cache) for cache in self.caches]
            if self._broken_by:
                yield from _without_time(rows, "not_run", f"{self._broken_by} broke this process's CUDA context")
            elif draws is None:
                yield from _without_time(rows, "invalid_problem", why_invalid)
            else:
                yield from self._measured(rows, problem, draws)

    def _measured(self, rows: list[Row], problem: Mapping[str, Any], draws: Draws) -> list[Row]:
        try:
            self._measure(rows, problem, draws)
        except _WrongError as error:
            return _without_time(rows, "incorrect", str(error))
        except Exception as error:  # A candidate may raise anything, and the rest go on.
            gpus = {arrays.gpu_of(draws.first), *self._floors}
            if not all(open_device(gpu).is_alive() for gpu in gpus):
                self._broken_by = rows[0].provider
            return _without_time(rows, "failed", _said(error))
        return rows

    def _measure(self, rows: list[Row], problem: Mapping[str, Any], draws: Draws) -> None:
        expected = draws.expected
        candidate = self.candidates[rows[0].provider]
        arguments = arrays.copied(draws.first)
        finish(arguments)
        result = parts_of(candidate(*arguments))
        finish((arguments, result))
        if expected and (fault := self.closeness.fault(on_host(result), expected[0])):
            raise _WrongError(fault)

        floors = self._floors_on(arrays.gpu_of((arguments, result)))
        timer, device = floors.timer, floors.timer.device
        in_arrays = _bytes_in_arrays(arguments, result)
        read, written = self._traffic(problem, *in_arrays)
        del result
        launches = _Launches(candidate, arguments, draws, device.ordinal)
        trial = timer.try_out(launches.run)
        for row in rows:
            row.device, row.environment = device.target.name, environment.describe_device(device)
            row.bytes, row.bytes_written = read + written, written
            is_cold = row.cache == "cold"
            touched = min(row.bytes, sum(in_arrays))
            copies = timer.copies(touched, trial, sum(in_arrays)) if is_cold else 1
            launches.hold(copies, timer)
            enter_timing(row, device, timer.time(launches.run, copies, touched, is_cold, trial), trial)
            launches.hold(1, timer)
        self._check_as_timed(launches, timer, trial)

        for row in rows:
            row.disposition = "passed" if expected else "not_verified"
            if expected and _has_nothing_finite(expected[0]):
                row.disposition, row.status = "not_verified", _NOTHING_FINITE
            elif draws.repeats and expected and not draws.results_differ and row.status == "success":
                row.status = _REPEATS
            if self.measures_floor:
                with suppress(TooLargeError):
                    row.floor_ms = floors.milliseconds(read, written, row.cache == "cold", device.target.arch >= 90)

    def _check_as_timed(self, launches: "_Launches", timer: Timer, trial: Trial | None) -> None:
        """Once more, on other values in the same arrays."""
        draws, device = launches.draws, timer.device
        with timer.replayer(launches.run, [0], trial) as replay, libraries_on(device.ordinal, timer.stream):

            def result_on(values: Any) -> list[np.ndarray]:
                device.synchronize()
                timer.keep_busy()  # Work on another stream would not wait for the new values.
                arrays.refill(launches.arguments[0], values)
                replay()
                device.synchronize()
                return on_host(launches.results[0])

            if not draws.results_differ:
                device.synchronize()
                before = on_host(launches.results[0])
                with _bits_inverted(launches.results[0]) as spoilt:
                    # A number, or a read-only array, cannot be spoilt.
                    if not have_same_bits(before, spoilt) and have_same_bits(result_on(draws.first), spoilt):
                        raise _WrongError(f"as it was timed, it left its result unwritten; {_STALE}")
            if draws.expected and (fault := self.closeness.fault(result_on(draws.second), draws.expected[1])):
                raise _WrongError(f"as it was timed, and on other values, {fault}; {_STALE}")

    def _floors_on(self, gpu: int | None) -> Floors:
        if gpu not in self._floors:
            self._floors[gpu] = Floors(timer_for(open_device(gpu), self.schedule))
        return self._floors[gpu]

    def _traffic(self, problem: Mapping[str, Any], read: int, written: int) -> tuple[int, int]:
        if self.count_bytes is None:
            return read, written
        given = self.count_bytes(**problem)
        counts = given if isinstance(given, tuple) and len(given) == 2 else (given,)
        if not all(isinstance(count, Real) and 0 <= float(count) < 2**62 for count in counts):
            raise ArgumentError(f"bytes gave {given!r}; it must give a count, or those read and written")
        if len(counts) == 2:
            return int(counts[0]), int(counts[1])
        share = int(given) * written // max(read + written, 1)
        return int(given) - share, share


class _Launches:
    """A candidate on copies of the inputs. Each copy's result is kept, so what it allocates rotates too."""

    def __init__(self, candidate: Callable[..., Any], arguments: Any, draws: Draws, gpu: int | None) -> None:
        self.candidate = candidate
        self.draws = draws
        self.gpu = gpu
        self.arguments = [arguments]
        self.results: list[Any] = [None]

    def hold(self, copies: int, timer: Timer) -> None:
        del self.arguments[copies:], self.results[copies:]
        with libraries_on(self.gpu, timer.stream):
            arrays.refill(self.arguments[0], self.draws.first)
            while len(self.arguments) < copies:
                self.arguments.append(arrays.copied(self.draws.first))
                self.results.append(None)
        timer.device.synchronize()

    def run(self, copies: Iterable[int], stream: int) -> None:
        with libraries_on(self.gpu, stream):
            for copy in copies:
                self.results[copy] = self.candidate(*self.arguments[copy])


def _bytes_in_arrays(arguments: Any, result: Any) -> tuple[int, int]:
    """Those read, and written. An argument that comes back counts as an output."""
    written = {arrays.of(x).address(x): arrays.of(x).distinct_bytes(x) for x in arrays.arrays_in(result)}
    read = [
        arrays.of(x).distinct_bytes(x) for x in arrays.arrays_in(arguments) if arrays.of(x).address(x) not in written
    ]
    return sum(read), sum(written.values())


@contextmanager
def _bits_inverted(result: Any) -> Iterator[list[np.ndarray]]:
    """Gives the inverted values. The old ones come back, since the result may be an array that the user keeps."""
    parts = arrays.arrays_in(parts_of(result))
    saved = arrays.copied(parts)
    for array in parts:
        arrays.of(array).invert_bits(array)
    try:
        yield on_host(result)
    finally:
        arrays.refill(parts, saved)
        finish(parts)


def _has_nothing_finite(parts: Sequence[np.ndarray]) -> bool:
    return any(part.size for part in parts) and not any(np.isfinite(part).any() for part in parts)


def _without_time(rows: list[Row], disposition: str, status: str) -> list[Row]:
    return [
        replace(row, disposition=disposition, status=status, runtime_ms=None, noise=None, samples=0) for row in rows
    ]


def _stored(value: Any) -> Any:
    """As a result file can hold it."""
    if isinstance(value, bool | str):
        return value
    return int(value) if isinstance(value, Integral) else float(value) if isinstance(value, Real) else str(value)


def _said(error: Exception) -> str:
    return str(error) if isinstance(error, OpforgeError) else f"{type(error).__name__}: {error}"
