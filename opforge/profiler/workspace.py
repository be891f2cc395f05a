"""One problem's arrays on a device: guarded, and in as many copies as cold timing rotates through."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from opforge.generator import Definition, Problem, Tensor
from opforge.generator.interval import Tolerance
from opforge.generator.team import TeamMemory
from opforge.profiler.inputs import Distribution
from opforge.runtime.device import Buffer, Device, Operand, view
from opforge.runtime.libraries.for_raw import RawArray
from opforge.runtime.peers import Peers, Seat
from opforge.teams import Team

TEAM_TIMEOUT = 60.0
GUARD_BYTES = 256
POISON = 0xFF
"""A NaN in every floating type that has one."""


class Slots:
    """Copies of one tensor, with guard bytes before, between and after them."""

    def __init__(
        self, device: Device, tensor: Tensor, copies: int, allocate: Callable[[int], Buffer] | None = None
    ) -> None:
        self.device, self.tensor, self.copies = device, tensor, copies
        self.low, self.high = tensor.span
        self.first = GUARD_BYTES + -self.low + (self.low + tensor.alignment % 16) % GUARD_BYTES
        """From a slot's start to the tensor's first element."""
        self.pitch = -(-(self.first + self.high) // GUARD_BYTES) * GUARD_BYTES
        self.buffer = (allocate or device.allocate)(copies * self.pitch + GUARD_BYTES)

    def address(self, copy: int) -> int:
        return self.buffer.address + copy * self.pitch + self.first

    def upload(self, span: np.ndarray) -> None:
        self.device.copy(self.address(0) + self.low, span.ctypes.data, span.nbytes)

    def replicate(self) -> None:
        done = 1
        while done < self.copies:
            more = min(done, self.copies - done)
            self.device.copy(self.buffer.address + done * self.pitch, self.buffer.address, more * self.pitch)
            done += more

    def poison(self) -> None:
        self.device.fill(self.buffer.address, POISON, self.pitch + GUARD_BYTES)

    def download(self) -> tuple[np.ndarray, bool]:
        """The first copy, and whether every byte around and between its elements is still poison."""
        slot = self.device.read(self.buffer.address, self.pitch + GUARD_BYTES)
        elements = view(self.tensor, slot.ctypes.data + self.first, slot)
        if self.high - self.low == self.tensor.nbytes:
            outside = np.concatenate([slot[: self.first + self.low], slot[self.first + self.high :]])
        else:
            outside = slot.copy()
            unit = np.frombuffer(bytes([POISON]) * elements.itemsize, f"V{elements.itemsize}")[0]
            view(self.tensor, outside.ctypes.data + self.first).view(unit.dtype)[...] = unit
        return elements, bool((outside == POISON).all())


class _Memory:
    """Hands out a workspace's slots as arrays."""

    def __init__(self, device: Device, slots: Mapping[str, Slots]) -> None:
        self.device = device
        self.slots = slots
        self.others: dict[tuple[str, Tensor], Slots] = {}
        """Scratch, and inputs that the problem ignores. They last, so that a graph can replay the call."""

    def array(self, copy: int, name: str, tensor: Tensor) -> RawArray:
        if name in self.slots:
            address = self.slots[name].address(copy)
        else:
            if (name, tensor) not in self.others:
                self.others[name, tensor] = Slots(self.device, tensor, 1)
            address = self.others[name, tensor].address(0)
        return RawArray(tensor, address, self.device.ordinal, partial(self.array, copy), home=self.device)


class Workspace:
    def __init__(
        self,
        device: Device,
        definition: Definition,
        call: Mapping[str, Any],
        copies: int = 1,
        distribution: Distribution | None = None,
        seed: int = 0,
        *,
        is_blank: bool = False,
    ) -> None:
        """A blank one has no values in its inputs."""
        self.device, self.definition, self.call, self.copies = device, definition, call, copies
        self.problem = definition.problem(**call)
        self.operands = [Operand(n, tensor, definition.writes(n)) for n, tensor in self.problem.tensors.items()]
        teams = {name: tensor for name, tensor, _ in self.operands if isinstance(tensor, TeamMemory)}
        self.teams = {name: peers for name, layout in teams.items() if (peers := self._peers(layout))}
        self.slots = {name: self._slots(name, tensor) for name, tensor, _ in self.operands if name not in teams}
        self.inputs = {name: value for name, value in call.items() if not isinstance(value, Tensor)}
        """The reference's arguments."""
        self._spans: dict[str, np.ndarray] = {}
        for number, (name, slots) in enumerate(self.slots.items()):
            slots.poison()
            is_read = name not in definition.outputs or (name in definition.updated and call.get(name))
            if is_read and not is_blank:
                span = self._spans[name] = np.empty(
                    (slots.high - slots.low) // slots.tensor.element.size, slots.tensor.element.dtype
                )
                self.inputs[name] = view(slots.tensor, span.ctypes.data - slots.low, span)
                self._fill(name, span, distribution or Distribution(), (seed, number))
                slots.upload(span)
            slots.replicate()

    def _peers(self, layout: TeamMemory) -> Peers | None:
        return Peers.local(self.device, layout, TEAM_TIMEOUT)

    def _slots(self, name: str, tensor: Tensor) -> Slots:
        return Slots(self.device, tensor, self.copies)

    def _fill(self, name: str, span: np.ndarray, distribution: Distribution, seed: tuple[int, int]) -> None:
        distribution.fill(span, self.inputs[name], seed)
        self.definition.condition(name, span, self.problem)

    @cached_property
    def arguments(self) -> list[dict[str, Any]]:
        """For each copy, the call's keywords. An output that the call leaves out is "allocated" in its slot."""
        memory = _Memory(self.device, self.slots)
        teams = {name: Team._of(Seat(peers, peers.layout)) for name, peers in self.teams.items()}
        tensors = {name: value for name, value in self.call.items() if isinstance(value, Tensor) and name not in teams}
        return [
            {**self.call, **teams, **{name: memory.array(copy, name, tensor) for name, tensor in tensors.items()}}
            for copy in range(self.copies)
        ]

    @cached_property
    def expected(self) -> Mapping[str, np.ndarray]:
        return self.definition.reference(**self.inputs)

    @cached_property
    def own_tolerance(self) -> Mapping[str, Tolerance]:
        return self.definition.tolerance(self.inputs, self.expected, peer=False)

    @cached_property
    def peer_tolerance(self) -> Mapping[str, Tolerance]:
        return self.definition.tolerance(self.inputs, self.expected, peer=True)

    @property
    def outputs(self) -> dict[str, Slots]:
        return {name: self.slots[name] for name, _, written in self.operands if written and name in self.slots}

    def reset_outputs(self) -> None:
        for name, slots in self.outputs.items():
            slots.poison()
            if name in self._spans:
                slots.upload(self._spans[name])

    def restore_inputs(self) -> None:
        for name, span in self._spans.items():
            self.slots[name].upload(span)
            self.slots[name].replicate()


def traffic(definition: Definition, problem: Problem) -> tuple[int, int]:
    """The bytes that must be read, and written."""
    sizes = {name: tensor.nbytes for name, tensor in problem.tensors.items() if not isinstance(tensor, TeamMemory)}
    written = sum(size for name, size in sizes.items() if name in definition.outputs)
    return sum(sizes.values()) - written, written
