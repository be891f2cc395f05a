"""A call's arguments, named and described: what a first call works from."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from opforge.errors import ArgumentError, ArgumentTypeError, unknown_name
from opforge.generator import Definition, Scalar
from opforge.generator.contract import declared_operands
from opforge.generator.team import TeamMemory
from opforge.runtime.arrays import describe_all
from opforge.runtime.device import Device, host_is_forced, open_device, why_no_gpu
from opforge.runtime.libraries.base import Array

LAUNCH_KEYWORDS = ("config", "pdl")


class Argument(NamedTuple):
    name: str
    value: Any
    array: Array | None = None
    scalar: Scalar | None = None
    """Its declaration, if it is a number that the kernel reads at run time."""


@dataclass(frozen=True)
class Call:
    definition: Definition
    arguments: tuple[Argument, ...]
    """In the caller's order."""
    positional_count: int

    @staticmethod
    def of(definition: Definition, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> "Call":
        operands = declared_operands(definition)
        given = dict(zip(argument_names(definition, args, keywords), (*args, *keywords.values()), strict=True))
        arrays = describe_all({name: value for name, value in given.items() if name not in LAUNCH_KEYWORDS})
        arguments = []
        for name, value in given.items():
            array = arrays.get(name)
            operand = operands.get(name) if operands and array is None and value is not None else None
            arguments.append(Argument(name, value, array, operand if isinstance(operand, Scalar) else None))
        return Call(definition, tuple(arguments), len(args))

    @property
    def arrays(self) -> dict[str, Array]:
        return {argument.name: argument.array for argument in self.arguments if argument.array}

    @property
    def lead(self) -> Argument:
        """The array that outputs are allocated beside: the first, and never a team."""
        arrays = [argument for argument in self.arguments if argument.array]
        return min(arrays, key=lambda argument: isinstance(self.arrays[argument.name].tensor, TeamMemory))

    def launch_options(self) -> tuple[Any, bool | None]:
        """The configuration that the caller named, or None; and pdl."""
        values = {argument.name: argument.value for argument in self.arguments}
        config, pdl = values.get("config"), values.get("pdl")
        if not isinstance(pdl, bool | None):
            raise ArgumentTypeError(f"pdl is {pdl!r}; pass True, False or None")
        return None if config is None else named_configuration(self.definition, config), pdl

    def described(self) -> dict[str, Any]:
        """The arguments by name, with a Tensor for each array."""
        return {each.name: each.array.tensor if each.array else each.value for each in self.arguments}

    def problem(self, replacements: Mapping[str, Any] | None = None) -> Any:
        """The family's view of the call, or its refusal."""
        own = {name: value for name, value in self.described().items() if name not in LAUNCH_KEYWORDS}
        return self.definition.problem(**own | dict(replacements or {}))

    def require_one_device(self) -> None:
        lead_name = self.lead.name
        lead = self.arrays[lead_name]
        for name, array in self.arrays.items():
            if array.ordinal != lead.ordinal and not (array.home and lead.ordinal is None):
                places = ["the host" if each.ordinal is None else f"GPU {each.ordinal}" for each in (lead, array)]
                raise ArgumentError(
                    f"{lead_name} is on {places[0]} and {name} on {places[1]}; put all arrays on one device"
                )

    def device(self) -> Device:
        self.require_one_device()
        for array in self.arrays.values():
            if array.home:
                return array.home
        ordinal = self.arrays[self.lead.name].ordinal
        return device_for_host_arrays() if ordinal is None else open_device(ordinal)


def signature_of(definition: Definition) -> inspect.Signature:
    operands = declared_operands(definition)
    return inspect.signature(definition.problem) if operands is None else operands.signature


def argument_names(definition: Definition, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> list[str]:
    signature = signature_of(definition)
    try:
        signature.bind(*args, **{name: value for name, value in keywords.items() if name not in LAUNCH_KEYWORDS})
    except TypeError as error:
        known = ", ".join([*signature.parameters, "config", "stream", "pdl"])
        raise ArgumentTypeError(f"{definition.name}: {error}; its arguments are {known}") from None
    return [*list(signature.parameters)[: len(args)], *keywords]


def named_configuration(definition: Definition, config: Any) -> Any:
    by_name = {str(configuration): configuration for configuration in definition.configurations}
    if str(config) not in by_name:
        raise unknown_name(f"configuration of {definition.name}", str(config), by_name)
    return by_name[str(config)]


def device_for_host_arrays() -> Device:
    if host_is_forced():
        return open_device(None)
    if reason := why_no_gpu():
        _warn_of_emulator(reason)
        return open_device(None)
    from opforge.runtime.gpu import current_ordinal

    return open_device(current_ordinal())


@cache
def _warn_of_emulator(reason: str) -> None:
    warnings.warn(
        f"{reason}, so opforge runs on its slow host emulator; OPFORGE_DEVICE=host says that this is meant",
        stacklevel=1,
    )
