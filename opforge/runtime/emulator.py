"""Runs a plan on the host, through a library built from the generated source and templates/host/."""

import ctypes
import os
import struct
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opforge.errors import DeviceError, TooLargeError
from opforge.generator import Entry, Launch, Target
from opforge.generator.contract import LARGEST_CLUSTER
from opforge.runtime.device import GEOMETRY, Buffer, Device, Launcher, Operand, view
from opforge.runtime.locks import freed_on_fork

# A launch runs twice and restores its outputs in between, which must not undo another's update of an amax.
_ONE_AT_A_TIME = freed_on_fork(threading.Lock())
_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)
# A block's stacks and shared memory take 75 MB, and a process may load hundreds of libraries, so they take turns.
_idle_blocks: list[ctypes.Array[ctypes.c_void_p]] = []


@contextmanager
def _borrowed_blocks() -> Iterator[int]:
    """The address of a cluster's worth of pointers, which the library fills in as it needs them."""
    try:
        blocks = _idle_blocks.pop()
    except IndexError:
        blocks = (ctypes.c_void_p * LARGEST_CLUSTER)()
    try:
        yield ctypes.addressof(blocks)
    finally:
        _idle_blocks.append(blocks)


class _Library:
    """A library keeps the state of a launch in static storage, so each launch at a time has its own copy."""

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


def _span(operand: Operand, address: int, entry: Entry) -> tuple[int, int, bool, bool]:
    low, high = operand.tensor.span
    return address + low, address + high, operand.written, operand.name in entry.reads_early


class Emulator(Device):
    is_host = True
    # An H100's figures, so that the emulator runs the choices and plans that a GPU would.
    target = Target("host", arch=90, multiprocessors=132, l2_bytes=50 << 20)

    def load(self, binary: bytes, symbols: Sequence[str]) -> list[Any]:
        library = _Library(binary)
        return [partial(library.call, symbol) for symbol in symbols]

    def launcher(self, function: Any, launch: Launch, pdl: bool) -> Launcher:
        entry = launch.entry

        def run(packed: bytes, operands: Sequence[Operand], addresses: Sequence[int]) -> None:
            *geometry, _ = GEOMETRY.unpack(packed[-GEOMETRY.size :])
            ranks = geometry[0]
            placed = list(zip(operands, addresses, strict=True))
            spans = np.array(
                [
                    _span(operand, address + distance, entry)
                    for operand, address in placed
                    for distance in launch.twins.get(operand.name, (0,))
                ]
            )
            parameters = np.frombuffer(packed, np.uint8)
            request = parameters.ctypes.data, spans.ctypes.data, len(spans), *geometry, entry.cluster, entry.waits

            def run_once(backwards: bool, only_x: int = -1) -> None:
                with _borrowed_blocks() as blocks:
                    function(struct.pack("15q", *request, backwards, only_x, blocks))

            if entry.ranks_along_x:
                # Once, since a team's epochs cannot be taken back; every other rank runs its threads backwards.
                with ThreadPoolExecutor(ranks) as pool:
                    list(pool.map(lambda rank: run_once(bool(rank % 2), rank), range(ranks)))
                return
            written = [
                view(operand.tensor, address).view(f"V{operand.tensor.element.size}")
                for operand, address in placed
                if operand.written
            ]
            with _ONE_AT_A_TIME:
                before = [array.copy() for array in written]
                run_once(backwards=True)
                other_order = [array.tobytes() for array in written]
                for array, saved in zip(written, before, strict=True):
                    array[...] = saved
                run_once(backwards=False)
                if other_order != [array.tobytes() for array in written]:
                    raise DeviceError(
                        "the emulator caught a fault: the result depends on thread order; is a barrier missing?"
                    )

        return run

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
