"""Runs a plan on the host, through a library built from the generated source and templates/host/emulator.h."""

import ctypes
import os
import struct
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opforge.errors import DeviceError, TooLargeError
from opforge.generator import Launch, Target
from opforge.runtime.device import Buffer, Device, Launcher, Operand, view

# A library keeps its fibers and shared memory in static storage.
_ONE_AT_A_TIME = threading.Lock()


class Emulator(Device):
    is_host = True
    # An H100's figures, so that the emulator runs the choices and plans that a GPU would.
    target = Target("host", arch=90, multiprocessors=132, l2_bytes=50 << 20)

    def load(self, binary: bytes, symbols: Sequence[str]) -> list[Any]:
        with tempfile.TemporaryDirectory(prefix="opforge-") as folder:
            path = Path(folder, "kernels.so")
            path.write_bytes(binary)
            library = ctypes.CDLL(str(path))
        return [ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)((f"emulate_{s}", library)) for s in symbols]

    def launcher(self, function: Any, launch: Launch, operands: Sequence[Operand], pdl: bool) -> Launcher:
        packed, pointers = launch.entry.parameters.pack(launch.arguments)
        position = {operand.name: index for index, operand in enumerate(operands)}
        bounds = [(*operand.tensor.span, operand.written) for operand in operands]

        def run_once(addresses: Sequence[int], backwards: bool) -> None:
            for offset, name in pointers:
                struct.pack_into("Q", packed, offset, addresses[position[name]])
            spans = np.array([(a + low, a + high, w) for a, (low, high, w) in zip(addresses, bounds, strict=True)])
            pointed = np.frombuffer(packed, np.uint8).ctypes.data, spans.ctypes.data
            settings = *launch.dimensions, launch.shared_bytes, launch.entry.waits, backwards
            if fault := function(struct.pack("12q", *pointed, len(spans), *settings)):
                raise DeviceError(f"the emulator caught a fault: {fault.decode()}")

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
