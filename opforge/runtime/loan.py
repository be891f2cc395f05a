"""Arrays that are borrowed for one call: any with DLPack or the CUDA array interface."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from opforge.errors import ArgumentError, ArgumentTypeError
from opforge.generator import Tensor
from opforge.runtime.device import open_device
from opforge.runtime.libraries.for_raw import RawArray
from opforge.runtime.libraries.protocols import Export, export
from opforge.runtime.releasing import release_after

# A graph may be replayed at any time, and nobody else holds a copy that was exported for it.
_COPIES_IN_GRAPHS: list[Export] = []


def can_borrow(value: Any) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


class Loan(ExitStack):
    """Each array is exported once, and held until the call's kernels have finished."""

    def __init__(self, stream: int) -> None:
        super().__init__()
        self.stream = stream
        self._exports: list[Export] = []
        self._originals: dict[RawArray, Any] = {}
        self._gpu: Any = None

    def borrow(self, name: str, array: Any, *, is_written: bool = False) -> RawArray:
        lent = export(name, array, self.stream)
        self._exports.append(lent)
        if lent.ordinal is not None:
            self._gpu = open_device(lent.ordinal)
        # DLPack's own flag for a copy is optional, but a second copy cannot have the first one's address.
        if (
            (is_written or self._is_capturing())
            and lent.tensor.size
            and export(name, array, self.stream).address != lent.address
        ):
            if is_written:
                raise ArgumentError(f"{name} exports a copy of itself, so what is written would be lost")
            _COPIES_IN_GRAPHS.append(lent)
        raw = RawArray(lent.tensor, lent.address, lent.ordinal, partial(self._allocate, array, lent), lent.writable)
        self._originals[raw] = array
        return raw

    def settle(self, result: Any) -> Any:
        """After the launch: the result, in the lenders' own arrays."""
        if self._gpu and not self._is_capturing():
            release_after([self._gpu.record(self.stream)], self._exports)

        def original(value: Any) -> Any:
            return self._originals[value] if isinstance(value, RawArray) else value

        returned = type(result)(*map(original, result)) if isinstance(result, tuple) else original(result)
        self._originals.clear()  # They refer back to this loan, which would then wait for the garbage collector.
        return returned

    def _allocate(self, like: Any, beside: Export, name: str, tensor: Tensor) -> RawArray:
        if name != "scratch":
            raise ArgumentTypeError(
                f"this call needs an output, {name}, which opforge cannot make for a {type(like).__name__}; "
                "pass the outputs in, or a torch, CuPy or JAX array"
            )
        address = self.enter_context(open_device(beside.ordinal).scratch(tensor.nbytes, self.stream))
        return RawArray(tensor, address, beside.ordinal, partial(self._allocate, like, beside))

    def _is_capturing(self) -> bool:
        return self._gpu is not None and self._gpu.is_capturing(self.stream)
