"""Runs a plan on the host, through a library built from the generated source and templates/host/."""

import ctypes
import os
import struct
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opforge.errors import DeviceError, TooLargeError
from opforge.generator import Launch, Target
from opforge.runtime.device import Buffer, Device, Launcher, Operand, view
from opforge.runtime.locks import freed_on_fork

# A launch runs twice and restores its outputs in between, which must not undo another's update of an amax.
_ONE_AT_A_TIME = freed_on_fork(threading.Lock())
_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)


class _Library:
    """A library keeps its fibers and shared memory in static storage, so each launch at a time has its own copy."""

    def __init__(self, binary: bytes) -> None:
        self.binary = binary
        self.idle = [self._load()]

    def _load(self) -> ctypes.CDLL:
        with tempfile.TemporaryDirectory(prefix="opforge-") as folder:
            path = Path(folder, "kernels.so")
            path.write_bytes(self.binary)
            return ctypes.CDLL(str(path))

    def call(self, symbol: str, request: bytes) -> None:
        try:
            copy = self.idle.pop()
        except IndexError:
            copy = self._load()
        fault = _PROTOTYPE((f"emulate_{symbol}", copy))(request)
        self.idle.append(copy)
        if fault:
            raise DeviceError(f"the emulator caught a fault: {fault.decode()}")


class Emulator(Device):
    is_host = True
    # An H100's figures, so that the emulator runs the choices and plans that a GPU would.
    target = Target("host", arch=90, multiprocessors=132, l2_bytes=50 << 20)

    def load(self, binary: bytes, symbols: Sequence[str]) -> list[Any]:
        library = _Library(binary)
        return [partial(library.call, symbol) for symbol in symbols]

    def launcher(self, function: Any, launch: Launch, operands: Sequence[Operand], pdl: bool) -> Launcher:
        unpatched, pointers = launch.entry.parameters.pack(launch.arguments)
        position = {operand.name: index for index, operand in enumerate(operands)}
        bounds = [(*operand.tensor.span, operand.written) for operand in operands]

        def run_once(addresses: Sequence[int], backwards: bool, only_x: int = -1) -> None:
            packed = np.array(unpatched, np.uint8)
            for offset, name in pointers:
                struct.pack_into("Q", packed.data, offset, addresses[position[name]])
            spans = np.array([(a + low, a + high, w) for a, (low, high, w) in zip(addresses, bounds, strict=True)])
            settings = *launch.dimensions, launch.shared_bytes, launch.entry.waits, backwards, only_x
            function(struct.pack("13q", packed.ctypes.data, spans.ctypes.data, len(spans), *settings))

        def run_ranks(addresses: Sequence[int], stream: int) -> None:
            """Once, since a team's epochs cannot be taken back; every other rank runs its threads backwards."""
            with ThreadPoolExecutor(launch.grid[0]) as pool:
                list(pool.map(lambda x: run_once(addresses, bool(x % 2), x), range(launch.grid[0])))

        def run(addresses: Sequence[int], stream: int) -> None:
            written = [
                view(operand.tensor, address).view(f"V{operand.tensor.element.size}")
                for operand, address in zip(operands, addresses, strict=True)
                if operand.written
            ]
            with _ONE_AT_A_TIME:
                before = [array.copy() for array in written]
                run_once(addresses, backwards=True)
                other_order = [array.tobytes() for array in written]
                for array, saved in zip(written, before, strict=True):
                    array[...] = saved
                run_once(addresses, backwards=False)
                if other_order != [array.tobytes() for array in written]:
                    raise DeviceError(
                        "the emulator caught a fault: the result depends on thread order; is a barrier missing?"
                    )

        return run_ranks if launch.entry.ranks_along_x else run

    def free_bytes(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def allocate(self, nbytes: int) -> Buffer:
        try:
            memory = np.empty(nbytes + 256, np.uint8)
        except MemoryError:
            raise TooLargeError(f"the host has no room for {nbytes:,} bytes") from None
        return Buffer(memory.ctypes.data + -memory.ctypes.data % 256, memory)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        ctypes.memmove(to, source, nbytes)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        ctypes.memset(address, byte, nbytes)

    def synchronize(self) -> None:
        """Launches have finished when they return."""
