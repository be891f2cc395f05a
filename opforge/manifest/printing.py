"""Prints a trace as one straight-line function: guards, overlap checks, allocations, launches and the result.

Running a plan as data would take longer than the launch. The text holds only names and integers made here; every other
value comes in through the function's globals.
"""

import logging
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import numpy as np

from opforge.errors import ArgumentTypeError
from opforge.generator import Field, Launch, Tensor
from opforge.generator.contract import declared_operands
from opforge.generator.operands import result_type
from opforge.generator.recording import pinned, shown
from opforge.manifest import loader
from opforge.manifest.aliasing import may_coincide, pairs_to_keep_apart, require_apart
from opforge.manifest.trace import Trace
from opforge.runtime.arrays import stream_getter
from opforge.runtime.device import GEOMETRY, Operand
from opforge.runtime.staging import staged

_LOG = logging.getLogger("opforge")

PrintedPlan = Callable[..., Any]
"""Takes its variables, then the stream. Gives the call's result, or None, having done nothing, if a guard fails."""


def printed_plan(trace: Trace, variables: Sequence[str]) -> PrintedPlan:
    # Spans and overlap compare sizes too, so printing may add guards.
    with trace.recording:
        body = list(_Printer(trace).lines())
    return define("plan", [*variables, "stream"], trace.recording.lines(body), trace.recording.scope)


def define(name: str, parameters: Sequence[str], body: Sequence[str], scope: dict[str, Any]) -> Callable[..., Any]:
    text = "\n    ".join([f"def {name}({', '.join(parameters)}):", *body])
    _LOG.debug("%s", text)
    made: dict[str, Any] = {}
    exec(_compiled(text), scope, made)
    return made[name]


@lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<opforge>", "exec")


class _Printer:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.definition = trace.call.definition
        self.arrays = trace.call.arrays
        self.text = trace.recording.text
        self.constant = trace.recording.constant
        self.operands = [*trace.given, *trace.missing]
        names = [argument.name for argument in trace.call.arguments] + [operand.name for operand in trace.missing]
        # An output that is given as None comes again among the missing, and the later place counts.
        self.places = {name: place for place, name in enumerate(names)}

    def lines(self) -> Iterator[str]:
        lead = self.arrays[self.trace.call.lead.name]
        yield from self._overlap_checks()
        yield from self._allocations()
        current = "0" if lead.ordinal is None else f"{self.constant(stream_getter(self.arrays))}({lead.ordinal})"
        yield f"if stream is None: stream = {current}"
        yield from self._marks()
        yield from self._hooks("before_launch")
        yield from self._launches(are_staged=lead.ordinal is None and not self.trace.device.is_host)
        yield from self._hooks("after_launch")
        yield f"return {self._result()}"

    def _overlap_checks(self) -> Iterator[str]:
        """The exact test is slow, so it is made only if the spans meet."""
        for first, second in pairs_to_keep_apart(self.trace.given):
            a, b = self._address(first.name), self._address(second.name)
            (first_low, first_high), (second_low, second_high) = first.tensor.span, second.tensor.span
            spans_meet = f"{self.text(second_low - first_high)} < {a} - {b} < {self.text(second_high - first_low)}"
            if may_coincide(self.trace.in_place, first, second):
                spans_meet += f" and {a} != {b}"
            check = self.constant(partial(require_apart, self.trace.in_place))
            yield f"if {spans_meet}: {check}({self._operand(first)}, {a}, {self._operand(second)}, {b})"

    def _allocations(self) -> Iterator[str]:
        """Scratch too comes from the stream-ordered allocator each time, so that no two streams or graphs share it."""
        lead_name = self.trace.call.lead.name
        library = self.arrays[lead_name].library
        for name, tensor, _ in self.trace.missing:
            value, address = self._value(name), self._address(name)
            sizes = self._tuple(tensor.shape)
            if tensor.is_dense:
                allocate = library.allocator(name, tensor.element)
            else:
                allocate = library.strided_allocator(name, tensor.element)
                sizes += f", {self._tuple(tensor.strides)}"
            yield f"{value} = {self.constant(allocate)}({self._value(lead_name)}, {sizes}, stream)"
            yield f"{address} = {library.address.format(x=value)}"
            if tensor.size:
                yield f"if not {address}: {self.constant(partial(_refuse_placeholder, name))}()"

    def _marks(self) -> Iterator[str]:
        written: dict[Any, list[str]] = {}
        for name, array in self.arrays.items():
            if self.definition.writes(name) and array.library.mark_written:
                written.setdefault(array.library.mark_written, []).append(self._value(name))
        for mark, values in written.items():
            yield f"{self.constant(mark)}(({', '.join(values)},))"

    def _hooks(self, moment: str) -> Iterator[str]:
        for name, array in self.arrays.items():
            if hook := getattr(array.library, moment):
                yield f"{self.constant(hook)}({self._value(name)}, stream)"

    def _launches(self, *, are_staged: bool) -> Iterator[str]:
        trace = self.trace
        launchers = loader.launchers(trace.device, self.definition, trace.configuration, trace.plan, trace.pdl)
        addresses = f"({', '.join(self._address(operand.name) for operand in self.operands)},)"
        if are_staged or trace.device.is_host:
            yield f"operands = ({', '.join(map(self._operand, self.operands))},)"
        if are_staged:
            yield f"with {self.constant(partial(staged, trace.device))}(operands, {addresses}, stream) as {addresses}:"
            yield "    pass"
        for launch, launcher in zip(trace.plan.launches, launchers, strict=True):
            arguments = [self._packed(launch)]
            if trace.device.is_host:
                arguments += ["operands", addresses]
            yield f"{'    ' if are_staged else ''}{self.constant(launcher)}({', '.join(arguments)})"

    def _packed(self, launch: Launch) -> str:
        """One call of struct's `pack`, on the values that vary and the constant stretches between them."""
        parameters = launch.entry.parameters
        geometry = *launch.dimensions, launch.shared_bytes
        template, _ = parameters.pack(
            {field.name: _present(launch.arguments[field.name]) for field in parameters.fields}
        )
        template += GEOMETRY.pack(*_present(geometry), 0)
        varying = [
            (parameters.offsets[field.name] + place * field.dtype.itemsize, code, value)
            for field in parameters.fields
            for place, code, value in self._varying(field, launch.arguments[field.name])
        ]
        for place, size in enumerate(geometry):
            if self.trace.recording.owns(size):
                varying.append((parameters.packed_size + 4 * place, "I", self.text(size)))
        varying.append((len(template) - 8, "Q", "stream"))

        layout, values = "<", []
        for offset, code, value in varying:
            if offset > (end := struct.calcsize(layout)):
                layout += f"{offset - end}s"
                values.append(self.constant(bytes(template[end:offset])))
            layout += code
            values.append(value)
        return f"{self.constant(struct.Struct(layout).pack)}({', '.join(values)})"

    def _varying(self, field: Field, argument: Any) -> Iterator[tuple[int, str, str]]:
        """The place in the field, struct's code and the expression of each element that is not constant."""
        if field.is_pointer:
            if argument is not None:
                yield 0, "Q", self._address(argument)
            return
        elements = argument if isinstance(argument, list | tuple) else [argument]
        if len(elements) == 1:
            elements = [elements[0]] * (field.length or 1)
        code = _STRUCT_CODES.get(field.dtype.name)
        for place, element in enumerate(elements):
            if not self.trace.recording.owns(element):
                continue
            if code and (field.dtype.kind == "f" or isinstance(shown(element), int)):
                yield place, code, self.text(element)
            else:
                convert = self.constant(partial(np.array, dtype=field.dtype))
                yield place, f"{field.dtype.itemsize}s", f"{convert}({self.text(element)}).tobytes()"

    def _result(self) -> str:
        present = {operand.name for operand in self.operands}
        values = [self._value(name) if name in present else "None" for name in self.definition.outputs]
        if len(values) == 1:
            return values[0]
        return f"{self.constant(tuple.__new__)}({self.constant(result_class(self.definition))}, ({', '.join(values)}))"

    def _value(self, name: str) -> str:
        return f"v{self.places[name]}"

    def _address(self, name: str) -> str:
        return f"a{self.places[name]}"

    def _tuple(self, sizes: Sequence[int]) -> str:
        return f"({''.join(f'{self.text(size)}, ' for size in sizes)})"

    def _operand(self, operand: Operand) -> str:
        name, tensor, written = operand
        if not any(map(self.trace.recording.owns, (*tensor.shape, *tensor.strides))):
            return self.constant(operand)
        rebuild = partial(_operand, name, tensor.element, pinned(tensor.alignment), written)
        return f"{self.constant(rebuild)}({self._tuple(tensor.shape)}, {self._tuple(tensor.strides)})"


_STRUCT_CODES = {
    "float16": "e",
    "float32": "f",
    "float64": "d",
    "int32": "i",
    "int64": "q",
    "uint32": "I",
    "uint64": "Q",
}


def result_class(definition: Any) -> Any:
    operands = declared_operands(definition)
    return (operands and operands.result) or result_type(tuple(definition.outputs))


def _present(argument: Any) -> Any:
    return list(map(shown, argument)) if isinstance(argument, list | tuple) else shown(argument)


def _operand(name: str, element: Any, alignment: int, written: bool, shape: Any, strides: Any) -> Operand:
    return Operand(name, Tensor(element, shape, strides, alignment), written)


def _refuse_placeholder(name: str) -> None:
    raise ArgumentTypeError(f"{name} was allocated with no memory behind it, as happens while torch is tracing")
