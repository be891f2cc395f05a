"""One trace as the body of a C function: its guards, then each launch's kernel, grid and argument bytes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opforge.errors import UnsupportedError
from opforge.export import c_text
from opforge.export.arguments import Operand
from opforge.export.expressions import Translator, Value
from opforge.generator import Field, Launch
from opforge.generator.recording import shown
from opforge.generator.render import Kernel
from opforge.manifest import loader
from opforge.manifest.trace import Trace

_REAL_WRITERS = {"float16": "put_f16", "bfloat16": "put_bf16", "float32": "put_f32", "float64": "put_f64"}


class CPlan:
    def __init__(self, trace: Trace, variables: Mapping[str, Any], operands: Sequence[Operand]) -> None:
        self.trace = trace
        self._variables = variables
        self._places = {operand.name: place for place, operand in enumerate(operands)}
        kernels = loader.plan_kernels(trace.call.definition, trace.configuration, trace.plan)
        self.kernels: list[tuple[Kernel, int]] = [(kernel, trace.device.target.arch) for kernel in kernels]

    def lines(self, kernel_numbers: Mapping[tuple[Kernel, int], int]) -> list[str]:
        variables = {name: Value(type(value), name, f"{name}_imaginary") for name, value in self._variables.items()}
        self._translator = Translator(variables, self.trace.recording.scope)
        body = list(self._body(kernel_numbers))
        used = set(re.findall(r"\w+", " ".join(body)))
        reads = (read for name, value in self._variables.items() for read in _reads(name, value))
        return [f"const {c_type} {name} = {source};" for c_type, name, source in reads if name in used] + body

    def _body(self, kernel_numbers: Mapping[tuple[Kernel, int], int]) -> Iterator[str]:
        recording, plan = self.trace.recording, self.trace.plan
        needed = [plan.scratch_bytes, *(value for launch in plan.launches for value in _numbers_of(launch))]
        yield from self._translator.statements(recording.lines(map(recording.text, filter(recording.owns, needed))))
        yield f"call->scratch_bytes = {self._in_c(plan.scratch_bytes).text};"
        for source, output in self.trace.in_place:
            if source in self._places and output in self._places:
                yield f"allow_in_place(call, {self._places[source]}, {self._places[output]});"
        for launch, kernel in zip(plan.launches, self.kernels, strict=True):
            entry = launch.entry
            geometry = ", ".join(self._in_c(size).text for size in (*launch.dimensions, launch.shared_bytes))
            yield f"add_launch(call, {kernel_numbers[kernel]}, {int(entry.waits)}, {entry.cluster}, {geometry});"
            yield from self._arguments(launch)
        yield "return call->fits;"

    def _arguments(self, launch: Launch) -> Iterator[str]:
        """They start as zeros."""
        parameters = launch.entry.parameters
        for field in parameters.fields:
            for place, value in enumerate(_elements(field, launch.arguments[field.name])):
                offset = parameters.offsets[field.name] + place * field.dtype.itemsize
                for statement in self._writes(field, offset, value):
                    yield f"{statement}; /* {c_text.remark(field.name)} */"

    def _writes(self, field: Field, offset: int, value: Any) -> Iterator[str]:
        dtype = field.dtype
        if field.is_pointer:
            if value is not None:
                address = "call->scratch" if value == "scratch" else f"call->arrays[{self._places[value]}]->data"
                yield f"put_pointer(call, {offset}, {address})"
        elif not self.trace.recording.owns(value):
            packed = np.zeros(1, dtype)
            packed[:] = shown(value)
            for start in range(0, dtype.itemsize, 8):
                word = packed.tobytes()[start : start + 8]
                if any(word):
                    yield f"put_bits(call, {offset + start}, {len(word)}, {int.from_bytes(word, 'little'):#x}u)"
        elif dtype.kind == "c":
            _, real, imaginary = self._in_c(value)
            half = dtype.itemsize // 2
            yield f"put_f{8 * half}(call, {offset}, {real})"
            yield f"put_f{8 * half}(call, {offset + half}, {imaginary})"
        elif dtype.name in _REAL_WRITERS:
            yield f"{_REAL_WRITERS[dtype.name]}(call, {offset}, (double){self._in_c(value).text})"
        elif dtype.kind == "b":
            yield f"put_bits(call, {offset}, 1, {self._in_c(value).text} != 0)"
        elif dtype.kind in "iu":
            writer = "put_signed" if dtype.kind == "i" else "put_unsigned"
            yield f"{writer}(call, {offset}, {dtype.itemsize}, (int64_t){self._in_c(value).text})"
        else:
            raise UnsupportedError(f"the parameter {field.name} holds {dtype}, which C cannot compute")

    def _in_c(self, value: Any) -> Value:
        return self._translator.expression(self.trace.recording.text(value))


def _reads(variable: str, value: Any) -> Iterator[tuple[str, str, str]]:
    """The type and name in C of a variable of trace.py, and where dispatch.c leaves it."""
    index, _, axis = variable[1:].partition("_")
    if variable[0] == "g":
        yield "int64_t", variable, f"call->alignments[{index}]"
    elif variable[0] in "ns":
        yield "int64_t", variable, f"call->arrays[{index}]->{'shape' if variable[0] == 'n' else 'strides'}[{axis}]"
    elif isinstance(value, int):
        yield "int64_t", variable, f"(int64_t)call->numbers[{index}]"
    else:
        yield "double", variable, f"call->numbers[{index}]"
        yield "double", f"{variable}_imaginary", f"call->imaginary_parts[{index}]"


def _elements(field: Field, argument: Any) -> list[Any]:
    elements = list(argument) if isinstance(argument, list | tuple | np.ndarray) else [argument]
    return elements * (field.length or 1) if len(elements) == 1 else elements


def _numbers_of(launch: Launch) -> Iterator[Any]:
    yield from (*launch.dimensions, launch.shared_bytes)
    for field in launch.entry.parameters.fields:
        yield from _elements(field, launch.arguments[field.name])
