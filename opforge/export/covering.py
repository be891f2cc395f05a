"""Traces calls until the plans serve every problem that an export names."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from types import SimpleNamespace
from typing import Any

from opforge.errors import ArgumentError, OpforgeError, UnsupportedError
from opforge.export.arguments import MOST_RANK, Operand, Spelling, default_of, operands_of
from opforge.export.plans import CPlan
from opforge.generator import Definition, Option, Scalar, Target, Tensor, element_type
from opforge.generator.render import Kernel
from opforge.generator.scalars import number
from opforge.manifest.call import Argument, Call
from opforge.manifest.operation import Operation, definition_of
from opforge.manifest.printing import define
from opforge.manifest.trace import trace
from opforge.runtime.arrays import describe
from opforge.runtime.libraries.for_raw import RawArray

MOST_PLANS = 2048
Calls = Iterable[Mapping[str, Any]]
"""Each has a Tensor for an array, and may leave outputs out or name a `config`."""


@dataclass
class Form:
    """Calls on one card with the same arrays, types, ranks and options. Only their plans' guards tell them apart."""

    target: int
    config: str | None
    arrays: dict[str, Tensor]
    """Those of its first call."""
    numbers: list[str]
    options: dict[str, Spelling]
    plans: list[CPlan] = field(default_factory=list)
    guards: list[Callable[..., Any]] = field(default_factory=list)


@dataclass
class Exported:
    kind: str
    definition: Definition
    forms: list[Form]

    @cached_property
    def operands(self) -> list[Operand]:
        return operands_of(self.definition)

    @property
    def kernels(self) -> Iterator[tuple[Kernel, int]]:
        return (kernel for form in self.forms for plan in form.plans for kernel in plan.kernels)


def cover(calls: Mapping[Operation, Calls], targets: Sequence[Target]) -> list[Exported]:
    coverings = [_Covering(operation) for operation in calls]
    plans = 0
    for covering, listed in zip(coverings, calls.values(), strict=True):
        for call in listed:
            for variant, (place, target) in product(covering.variants(call), enumerate(targets)):
                plans += covering.add(variant, place, target)
            if plans > MOST_PLANS:
                raise ArgumentError(
                    f"the export needs more than {MOST_PLANS:,} plans, which is the limit; make several"
                )
    return [Exported(each.kind, each.definition, list(each.forms.values())) for each in coverings]


class _Covering:
    def __init__(self, operation: Operation) -> None:
        self.kind = operation.kind
        self.definition = definition_of(operation)
        self.operands = operands_of(self.definition)
        self.scalars = [operand for operand in self.operands if isinstance(operand, Scalar)]
        self.forms: dict[Hashable, Form] = {}

    def variants(self, call: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """The call as C makes it, with every output. Then the same with each scalar as a number, or left unset."""
        named = self._whole(call)
        yield named
        for values in product(*(self._ways(scalar, named[scalar.name]) for scalar in self.scalars)):
            variant = {**call, **{scalar.name: value for scalar, value in zip(self.scalars, values, strict=True)}}
            if any(variant[scalar.name] is not named[scalar.name] for scalar in self.scalars):
                try:
                    with warnings.catch_warnings(action="error"):
                        whole = self._whole(variant)
                except (OpforgeError, Warning):
                    continue
                yield whole

    @staticmethod
    def _ways(scalar: Scalar, value: Any) -> list[Any]:
        as_number = [scalar.stand_in] if value is None or isinstance(value, Tensor) else []
        if scalar.stand_in == 0:  # A zero switches an operand off, as beta's does, so the plans differ.
            as_number = [0, 1]
        unset = [None] if scalar.default is None and value is not None else []
        return [value, *as_number, *unset]

    def _whole(self, call: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in call.items() if value is not None and name != "config"}
        whole = given | dict(self.definition.problem(**given).tensors)
        for operand in self.operands:
            if isinstance(operand, Scalar | Option):
                whole.setdefault(operand.name, default_of(operand))
            elif not isinstance(whole.get(operand.name), Tensor):
                whole[operand.name] = None
            elif len(whole[operand.name].shape) > MOST_RANK:
                raise ArgumentError(f"{operand.name} has more than {MOST_RANK} axes, which is the limit in C")
        return {operand.name: whole[operand.name] for operand in self.operands} | {"config": call.get("config")}

    def add(self, call: Mapping[str, Any], place: int, target: Target) -> int:
        """Gives how many plans that took."""
        form = self._form(call, place)
        variables = self._variables(call)
        if any(passes(**variables) for passes in reversed(form.guards)):
            return 0
        traced = trace(self._call_on(target, call), variables.keys(), is_portable=True)
        form.plans.append(CPlan(traced, variables, self.operands))
        form.guards.append(
            define("guards", list(variables), traced.recording.lines(["return True"]), traced.recording.scope)
        )
        if not form.guards[-1](**variables):
            raise UnsupportedError(f"{self.definition.name} makes a plan that does not serve its own call")
        return 1

    def _form(self, call: Mapping[str, Any], place: int) -> Form:
        arrays = {name: value for name, value in call.items() if isinstance(value, Tensor)}
        numbers = [each.name for each in self.scalars if call[each.name] is not None and each.name not in arrays]
        options = {each.name: Spelling.of(each, call[each.name]) for each in self.operands if isinstance(each, Option)}
        config = None if call["config"] is None else str(call["config"])
        traits = [(name, tensor.element, len(tensor.shape)) for name, tensor in arrays.items()]
        key = place, config, *traits, *numbers, *options.items()
        return self.forms.setdefault(key, Form(place, config, arrays, numbers, options))

    def _variables(self, call: Mapping[str, Any]) -> dict[str, Any]:
        """As trace.py names them."""
        variables: dict[str, Any] = {}
        for index, operand in enumerate(self.operands):
            value = call[operand.name]
            if isinstance(value, Tensor):
                variables[f"g{index}"] = value.alignment
                for axis, (extent, stride) in enumerate(zip(value.shape, value.strides, strict=True)):
                    variables |= {f"n{index}_{axis}": extent, f"s{index}_{axis}": stride}
            elif isinstance(operand, Scalar) and value is not None:
                variables[f"x{index}"] = number(operand.name, value, element_type(operand.element))
        return variables

    def _call_on(self, target: Target, call: Mapping[str, Any]) -> Call:
        """With arrays that stand for memory on a card that this machine need not have."""
        card: Any = SimpleNamespace(target=target)
        scalars = {scalar.name: scalar for scalar in self.scalars}
        arguments = []
        for name, value in call.items():
            if isinstance(value, Tensor):
                raw = RawArray(value, 256 + value.alignment, 0, _never_allocates, home=card)
                arguments.append(Argument(name, raw, describe(name, raw)))
            else:
                arguments.append(Argument(name, value, None, None if value is None else scalars.get(name)))
        return Call(self.definition, tuple(arguments), 0)


def _never_allocates(name: str, tensor: Tensor) -> RawArray:
    raise AssertionError("a trace allocates nothing")
