"""A problem's inputs, drawn twice, and the reference's results on them. Only copies of them are ever handed out."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from opforge.errors import OpforgeError
from opforge.profiler.callables import arrays
from opforge.profiler.callables.checking import Closeness, have_same_bits, on_host
from opforge.runtime.device import open_device

Arguments = tuple[Any, ...]
_SAMPLE = 4096


class Draws:
    """A candidate that remembers its result on the first draw is wrong on the second."""

    def __init__(
        self,
        inputs: Callable[..., Any],
        problem: Mapping[str, Any],
        reference: Callable[..., Any] | None,
        closeness: Closeness,
    ) -> None:
        self.reference = reference
        self.closeness = closeness
        self.first = _drawn(inputs, problem)
        self.second = _drawn(inputs, problem)
        self.repeats = arrays.outline(self.first) != arrays.outline(self.second) or _look_alike(self.first, self.second)
        if self.repeats:
            self.second = self.first
        finish(self.first)

    @cached_property
    def expected(self) -> tuple[list[np.ndarray], list[np.ndarray]] | None:
        """On each draw. Where `inputs` repeats itself, the second is the first with a change that shows."""
        if self.reference is None:
            return None
        first = self._reference_on(self.first)
        if not self.repeats:
            return first, self._reference_on(self.second)
        for change in (_halved, _bent):
            changed = arrays.copied(self.first, change)
            second = self._reference_on(changed)
            if self.closeness.fault(first, second):
                self.second = changed
                return first, second
        return first, first

    @cached_property
    def results_differ(self) -> bool:
        return bool(self.expected and self.closeness.fault(*self.expected))

    def _reference_on(self, arguments: Arguments) -> list[np.ndarray]:
        assert self.reference
        try:
            return result_on_host(self.reference, arrays.copied(arguments))
        except Exception as error:
            raise OpforgeError(f"the reference failed: {error}") from error


def _halved(values: Any) -> Any:
    """Unlike most changes, this keeps an array sorted, positive or symmetric, and exact sums exact."""
    return values * 0.5


def _bent(values: Any) -> Any:
    """For results that a common factor does not change, as a norm's. It too keeps order and signs."""
    return values * (0.25 + 0.75 / (1 + abs(values)))


def result_on_host(function: Callable[..., Any], arguments: Arguments) -> list[np.ndarray]:
    finish(arguments)
    result = function(*arguments)
    finish((arguments, result))
    return on_host(result)


def finish(value: Any) -> None:
    """Waits for every stream of the GPU that holds its arrays."""
    if (gpu := arrays.gpu_of(value)) is not None:
        open_device(gpu).synchronize()


def _drawn(inputs: Callable[..., Any], problem: Mapping[str, Any]) -> Arguments:
    """A copy, since `inputs` may refill the same arrays each time."""
    made = inputs(**problem)
    return arrays.copied(tuple(made) if isinstance(made, tuple | list) else (made,))


def _look_alike(first: Arguments, second: Arguments) -> bool:
    starts = (
        [arrays.of(x).to_numpy(x.reshape(-1)[:_SAMPLE]) for x in arrays.arrays_in(each)] for each in (first, second)
    )
    return have_same_bits(*starts)
