"""Checks and plans a call on recorded numbers, so that the plan serves every call that passes its guards.

The argument at position i has these variables: v{i} itself, a{i} its address, n{i}_{axis} and s{i}_{axis} its extents
and strides, g{i} its alignment, and x{i} its value as a run-time scalar. Those that are `varying` are recorded, and
the rest are constants.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from opforge.errors import UnsupportedError
from opforge.generator import Plan, Tensor, element_type
from opforge.generator.recording import Recording, pinned, shown
from opforge.generator.scalars import number
from opforge.manifest import loader, tuning, workload
from opforge.manifest.aliasing import InPlace, require_writable
from opforge.manifest.call import Call
from opforge.runtime.device import Device, Operand
from opforge.runtime.libraries.base import Array


@dataclass(frozen=True)
class Trace:
    call: Call
    recording: Recording
    device: Device
    configuration: Any
    plan: Plan
    pdl: bool
    in_place: InPlace
    given: list[Operand]
    missing: list[Operand]
    """The outputs that the caller left out, then any scratch."""


def trace(call: Call, varying: Collection[str] = (), *, is_portable: bool = False) -> Trace:
    if varying:
        try:
            return _trace(call, varying, is_portable, pins=False)
        except Exception:
            # The call is wrong, and plain numbers will say so; or the family needs plain numbers.
            pass
    return _trace(call, varying, is_portable, pins=True)


def _trace(call: Call, varying: Collection[str], is_portable: bool, *, pins: bool) -> Trace:
    definition = call.definition
    configuration, pdl = call.launch_options()
    with Recording(is_portable=is_portable) as recording:
        recorded = _Inputs(recording, varying, pins).of(call)
        problem = call.problem(recorded)
        device = call.device()
        if configuration is None:
            configuration = tuning.tuned_or_default(definition, problem, device.target)
        elif reason := definition.refusal(configuration, problem):
            raise UnsupportedError(f"config {configuration} cannot run this problem: {reason}")
        plan = definition.plan(configuration, problem, device.target)

        given = [Operand(name, recorded[name], definition.writes(name)) for name in call.arrays]
        require_writable(call, given)
        missing = [Operand(name, tensor, True) for name, tensor in problem.tensors.items() if name not in call.arrays]
        if plan.scratch_bytes:
            missing.append(Operand("scratch", Tensor.dense("s8", (plan.scratch_bytes,)), True))
        in_place = definition.in_place_for(problem)
        if is_recording := workload.is_recording(call):
            definition.problem_class(problem)  # Leaves guards, so that a call of another class comes here too.
    pdl = loader.uses_pdl(device.target, pdl)
    if is_recording:
        workload.record(call, configuration, plan)
    return Trace(call, recording, device, configuration, plan, pdl, in_place, given, missing)


class _Inputs:
    """A call's tensors and scalars, in recorded numbers.

    A size that equals an earlier one, or a stride that follows from another axis, is taken to do so by design, and is
    written in those terms. The family's own tests of it then need no guard; a coincidence costs one more trace.
    """

    def __init__(self, recording: Recording, varying: Collection[str], pins: bool) -> None:
        self.recording = recording
        self.varying = varying
        self.pins = pins
        self.extents: list[Any] = []

    def of(self, call: Call) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        for index, (name, value, array, scalar) in enumerate(call.arguments):
            if array:
                inputs[name] = self._tensor(index, array)
            elif scalar and f"x{index}" in self.varying:
                inputs[name] = self._variable(f"x{index}", number(name, value, element_type(scalar.element)))
        return inputs

    def _tensor(self, index: int, array: Array) -> Tensor:
        tensor = array.tensor
        if not any(name.startswith((f"n{index}_", f"s{index}_")) or name == f"g{index}" for name in self.varying):
            return tensor
        shape = []
        for axis, extent in enumerate(tensor.shape):
            shape.append(self._size(f"n{index}_{axis}", extent, self.extents))
            self.extents.append(shape[-1])
        unit = tensor.element.size if array.library.strides_in_bytes else 1
        strides = [0] * len(shape)
        dense_stride = unit
        for axis in sorted(range(len(shape)), key=lambda axis: abs(tensor.strides[axis])):
            if shape[axis] > 1:
                stride = self._size(f"s{index}_{axis}", tensor.strides[axis] * unit, [dense_stride])
                # Always so here. The comparison leaves a guard, which turns away misaligned strides.
                strides[axis] = stride // unit if stride % unit == 0 else 0
                dense_stride = stride * shape[axis]
        alignment = self._size(f"g{index}", tensor.alignment, [])
        return Tensor(tensor.element, tuple(shape), tuple(strides), alignment)

    def _size(self, name: str, value: int, lookalikes: list[Any]) -> Any:
        if name not in self.varying:
            return value
        size = self._variable(name, value)
        for other in lookalikes:
            if self.recording.owns(other) and shown(other) == value and size == other:
                return other
        return size

    def _variable(self, name: str, value: Any) -> Any:
        variable = self.recording.variable(name, value)
        return pinned(variable) if self.pins else variable
