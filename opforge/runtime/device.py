"""What the GPU and the host emulator both offer."""

import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opforge.errors import DeviceError, MissingToolError
from opforge.generator import Launch, Target, Tensor


class Operand(NamedTuple):
    name: str
    tensor: Tensor
    written: bool


GEOMETRY = struct.Struct("<7I4xQ")
"""A launch's grid, block, shared bytes and stream, as the driver's CUlaunchConfig begins."""

Launcher = Callable[..., None]
"""Takes the kernel's packed arguments and then its GEOMETRY, in one string of bytes.

The emulator's takes the operands and their addresses too, which it checks each access against.
"""


@dataclass(eq=False)
class Buffer:
    """Memory that lasts as long as this object."""

    address: int
    owner: Any = None


class Device(ABC):
    target: Target
    is_host: bool
    ordinal: int | None = None

    @abstractmethod
    def load(self, binary: bytes, symbols: Sequence[str]) -> list[Any]:
        """The functions of these names in a compiled file."""

    @abstractmethod
    def launcher(self, function: Any, launch: Launch, pdl: bool) -> Launcher:
        """For launches of this entry, whatever their geometry and arguments."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Aligned to 256 bytes."""

    def allocate_on_host(self, nbytes: int) -> Buffer:
        """Host memory that kernels can write, at the same address."""
        return self.allocate(nbytes)

    @contextmanager
    def scratch(self, nbytes: int, stream: int) -> Iterator[int]:
        """The address of memory for the work that is put on `stream` inside the block."""
        buffer = self.allocate(nbytes)
        yield buffer.address

    @abstractmethod
    def copy(self, to: int, source: int, nbytes: int) -> None:
        """Between any two addresses, on the host or here; it has finished on return."""

    @abstractmethod
    def fill(self, address: int, byte: int, nbytes: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    def is_alive(self) -> bool:
        """False once a faulty kernel has broken the context."""
        try:
            self.synchronize()
        except DeviceError:
            return False
        return True

    def read(self, address: int, nbytes: int) -> np.ndarray:
        data = np.empty(nbytes, np.uint8)
        self.copy(data.ctypes.data, address, nbytes)
        return data


def view(tensor: Tensor, address: int, owner: Any = None) -> np.ndarray:
    """Host memory as an array, which keeps `owner` alive."""
    size = tensor.element.size
    strides = tuple(stride * size for stride in tensor.strides)
    interface = {"shape": tensor.shape, "strides": strides, "typestr": f"|V{size}", "data": (address or 16, False)}
    return np.asarray(_HostMemory({**interface, "version": 3}, owner)).view(tensor.element.dtype)


@dataclass
class _HostMemory:
    __array_interface__: dict[str, Any]
    owner: Any


@cache
def open_device(ordinal: int | None) -> Device:
    """A GPU by its number, or the emulator for None."""
    if ordinal is None:
        from opforge.runtime.emulator import Emulator

        return Emulator()
    from opforge.runtime.gpu import Gpu

    return Gpu(ordinal)


def host_is_forced() -> bool:
    return os.environ.get("OPFORGE_DEVICE", "").lower() == "host"


@cache
def why_no_gpu() -> str | None:
    from opforge.runtime.gpu import current_ordinal, device_count, require_usable

    try:
        device_count()
        require_usable(current_ordinal())
    except MissingToolError as error:
        return str(error)
    return None
