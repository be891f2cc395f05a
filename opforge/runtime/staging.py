"""Host arrays to a GPU and back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opforge.generator.team import TeamMemory
from opforge.runtime.device import Operand, view


@contextmanager
def staged(gpu: Any, operands: Sequence[Operand], addresses: Sequence[int], stream: int) -> Iterator[list[int]]:
    """The addresses of copies on the GPU. Each keeps its strides and alignment, so the plan is a device array's."""
    spans = {i: operand.tensor.span for i, operand in enumerate(operands) if not isinstance(operand.tensor, TeamMemory)}
    buffers, copies = [], list(addresses)
    for i, (low, high) in spans.items():
        lead = (addresses[i] + low) % 16
        buffers.append(buffer := gpu.allocate(lead + high - low))
        gpu.copy(buffer.address + lead, addresses[i] + low, high - low)
        copies[i] = buffer.address + lead - low
    yield copies
    gpu.wait_for(stream)
    for i, (low, high) in spans.items():
        if operands[i].written:
            # Element by element: the gaps between an output's rows may be another thread's.
            data = gpu.read(copies[i] + low, high - low)
            view(operands[i].tensor, addresses[i])[...] = view(operands[i].tensor, data.ctypes.data - low)
