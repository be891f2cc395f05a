"""Host arrays to a GPU and back."""

from collections.abc import Sequence
from typing import cast

from opforge.runtime.device import Device, Launcher, Operand, view


def through_gpu(device: Device, run: Launcher, operands: Sequence[Operand]) -> Launcher:
    """`run` for host addresses. Each array keeps its strides and alignment, so the plan is a device array's."""
    from opforge.runtime.gpu import Gpu

    spans = [operand.tensor.span for operand in operands]

    def staged(addresses: Sequence[int], stream: int) -> None:
        buffers, copies = [], []
        for address, (low, high) in zip(addresses, spans, strict=True):
            lead = (address + low) % 16
            buffers.append(buffer := device.allocate(lead + high - low))
            device.copy(buffer.address + lead, address + low, high - low)
            copies.append(buffer.address + lead - low)
        run(copies, stream)
        cast(Gpu, device).wait_for(stream)
        for operand, address, copy, (low, high) in zip(operands, addresses, copies, spans, strict=True):
            if operand.written:
                # Element by element: the gaps between an output's rows may be another thread's.
                data = device.read(copy + low, high - low)
                view(operand.tensor, address)[...] = view(operand.tensor, data.ctypes.data - low)

    return staged
