"""Operations inside torch.compile and torch.export, as custom ops that serve every family.

Compiling or exporting a call imports this module. A process that loads an exported program imports it first.
"""

import ast
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from opforge.errors import ArgumentError
from opforge.generator import Definition, Scalar, Tensor
from opforge.generator.contract import declared_operands
from opforge.generator.elements import array_element
from opforge.generator.operands import REQUIRED
from opforge.manifest.call import LAUNCH_KEYWORDS, argument_names
from opforge.manifest.choosing import chosen_operation
from opforge.manifest.dispatch import Dispatcher
from opforge.manifest.operation import OPERATIONS, definition_of, operation_by_key, operation_of
from opforge.manifest.printing import result_class
from opforge.runtime.libraries.for_torch import NEEDS_GRADIENT, torch_dtype
from opforge.runtime.libraries.torch_private import hide_from_dynamo

__all__: list[str] = []

# Of the text that names a call, which exported programs store.
_SPEC_VERSION = 1
# Stands for an output that a call does not have; no output is allocated in this type.
_ABSENT = torch.uint8

hide_from_dynamo(Dispatcher.call)


def compiled_call(key: str, args: tuple[Any, ...], keywords: dict[str, Any], stream: Any) -> Any:
    """What Dynamo traces in place of a call."""
    if _obstacle((*args, *keywords.values()), keywords, stream):
        return untraced(_eager_call, key, args, keywords, stream)
    return _as_custom_ops(key, args, keywords)


def exported_call(definition: Definition, args: tuple[Any, ...], keywords: dict[str, Any], stream: Any) -> Any:
    if obstacle := _obstacle((*args, *keywords.values()), keywords, stream):
        raise ArgumentError(f"{obstacle} cannot be exported")
    return _as_custom_ops(operation_of(definition)._key, args, keywords)


@torch.compiler.disable(reason="opforge cannot compile a bound launch, or a call with stream=, a NumPy value or a team")
def untraced(function: Any, *args: Any) -> Any:
    return function(*map(_with_numpy_scalars, args))


def _with_numpy_scalars(argument: Any) -> Any:
    """A NumPy scalar comes out of a graph break as an array with no axes."""
    if not isinstance(argument, dict):
        return argument
    return {name: v[()] if isinstance(v, np.ndarray) and not v.ndim else v for name, v in argument.items()}


@torch.compiler.assume_constant_result
def chosen_key(*choices: Any) -> str:
    return chosen_operation(choices)._key


def _eager_call(key: str, args: tuple[Any, ...], keywords: dict[str, Any], stream: Any) -> Any:
    return OPERATIONS[key]._dispatcher.call(args, keywords, stream)


def _obstacle(values: Sequence[Any], keywords: dict[str, Any], stream: Any) -> str | None:
    if stream is not None:
        return "a call with stream="
    if "team" in keywords:
        return "a collective"
    # Dynamo presents NumPy's scalars as arrays too.
    if any(isinstance(value, (np.ndarray, np.generic)) for value in values):
        return "a call with a NumPy value"
    return None


def _as_custom_ops(key: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    names, outputs, updated, scalars = _roles(key, len(args), tuple(keywords))
    values = (*args, *keywords.values())
    inputs: dict[str, Any] = {}
    written: dict[str, Any] = {}
    changing, reals, integers, constants = {}, {}, {}, {}
    for place, name in enumerate(names):
        value = values[place]
        if isinstance(value, torch.Tensor):
            if value.requires_grad and torch.is_grad_enabled():
                raise ArgumentError(NEEDS_GRADIENT.format(name=name))
            (written if name in outputs or name in updated else inputs)[name] = value
        elif isinstance(value, (float, torch.SymFloat)):
            if name in scalars and not has_static_value(value):
                # torch recompiles for each value of a float that reaches a custom op, but not for arithmetic on it.
                changing[name] = torch.ones((), dtype=torch.float64, device="cpu") * value
            else:
                reals[name] = value
        elif isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
            integers[name] = value
        elif name == "config" and value is not None:
            constants[name] = value if isinstance(value, str) else value.__str__()
        elif value is not None:
            constants[name] = value

    def spec() -> str:
        numbers = tuple(reals), tuple(integers), tuple(constants.items())
        return _spec_text(key, tuple(changing), (*inputs, *written), *numbers)

    overload = "host_scalars" if changing else "default"
    read = [*changing.values(), *inputs.values()]
    numbers = list(reals.values()), list(integers.values())
    missing = [name for name in outputs if name not in written]
    mutates = len(written) > 0
    if missing:
        make = torch.ops.opforge.allocate.default if mutates else getattr(torch.ops.opforge.call, overload)
        made = make(spec(), [*read, *written.values()], *numbers)
        written.update({name: made[index] for index, name in enumerate(missing) if made[index].dtype != _ABSENT})
    if mutates:
        getattr(torch.ops.opforge.call_into, overload)(spec(), read, list(written.values()), *numbers)
    results = [written.get(name) for name in outputs]
    return results[0] if len(results) == 1 else OPERATIONS[key]._result_class(*results)


@torch.compiler.assume_constant_result
def _roles(key: str, positional_count: int, keywords: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    """The names of the arguments, the outputs, the updated arrays and the run-time scalars."""
    definition = definition_of(OPERATIONS[key])
    names = argument_names(definition, (None,) * positional_count, dict.fromkeys(keywords))
    scalars = [operand.name for operand in declared_operands(definition) or () if isinstance(operand, Scalar)]
    # Dynamo can read an attribute, but cannot make a class, or take one as a constant result.
    OPERATIONS[key]._result_class = result_class(definition)
    return tuple(names), tuple(definition.outputs), tuple(definition.updated), tuple(scalars)


@torch.compiler.assume_constant_result
def _spec_text(*parts: Any) -> str:
    return repr((_SPEC_VERSION, *parts))


class _Spec(NamedTuple):
    key: str
    changing: tuple[str, ...]
    """The scalars that come first among the tensors, on the host."""
    names: tuple[str, ...]
    """Of the tensors, the reals and the integers, in that order."""
    constants: dict[str, Any]

    @property
    def dispatcher(self) -> Dispatcher:
        return operation_by_key(self.key)._dispatcher

    def keywords(self, tensors: Sequence[Any], reals: Sequence[float], integers: Sequence[int]) -> dict[str, Any]:
        # An output that was asked for with True is among the tensors once it has been allocated.
        return self.constants | dict(zip(self.names, (*tensors, *reals, *integers), strict=True))


@cache
def _parsed(text: str) -> _Spec:
    try:
        version, *parts = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise ArgumentError(f"only tensors and plain Python values can be compiled, and the call is {text}") from None
    if version != _SPEC_VERSION:
        raise ArgumentError(f"the program's calls have version {version}, and this opforge reads {_SPEC_VERSION}")
    key, changing, tensors, reals, integers, constants = parts
    return _Spec(key, changing, changing + tensors + reals + integers, dict(constants))


def _run(text: str, tensors: list[Any], reals: list[float], integers: list[int]) -> Any:
    spec = _parsed(text)
    keywords = spec.keywords(tensors, reals, integers)
    for name in spec.changing:
        keywords[name] = keywords[name].item()
    return spec.dispatcher.call((), keywords, None)


def _call(text: str, inputs: list[Any], reals: list[float], integers: list[int]) -> list[Any]:
    result = _run(text, inputs, reals, integers)
    if not isinstance(result, tuple):
        return [result]
    return [inputs[-1].new_empty(0, dtype=_ABSENT) if tensor is None else tensor for tensor in result]


def _call_into(text: str, inputs: list[Any], written: list[Any], reals: list[float], integers: list[int]) -> None:
    _run(text, inputs + written, reals, integers)


def _allocate(text: str, tensors: list[Any], reals: list[float], integers: list[int]) -> list[Any]:
    """The outputs that the call leaves out. It checks the call too, and its sizes may be symbolic."""
    spec = _parsed(text)
    definition = spec.dispatcher.definition
    given = spec.keywords(tensors, reals, integers)
    planned = definition.problem(**_described(definition, given, spec.changing)).tensors
    made = []
    for name in definition.outputs:
        if isinstance(given.get(name), torch.Tensor):
            continue
        if name not in planned:
            made.append(tensors[-1].new_empty(0, dtype=_ABSENT))
            continue
        made.append(_empty(tensors[-1], planned[name]))
        if name in definition.updated:
            made[-1].zero_()
    return made


def _empty(like: Any, tensor: Tensor) -> Any:
    dtype = torch_dtype(tensor.element)
    if tensor.is_dense:
        return like.new_empty(tensor.shape, dtype=dtype)
    return like.new_empty_strided(tensor.shape, [stride or 1 for stride in tensor.strides], dtype=dtype)


def _described(definition: Definition, given: dict[str, Any], changing: Sequence[str]) -> dict[str, Any]:
    operands = declared_operands(definition)
    described: dict[str, Any] = {}
    for name, value in given.items():
        operand = operands.get(name) if operands else None
        if isinstance(operand, Scalar) and (name in changing or isinstance(value, torch.SymInt)):
            # Its value is not known yet, and no shape depends on it. One that has a default is safest left out.
            if operand.or_array or operand.default is REQUIRED:
                described[name] = operand.stand_in
        elif isinstance(value, torch.Tensor):
            described[name] = Tensor(array_element(value.dtype, name), tuple(value.shape), value.stride())
        elif isinstance(value, torch.SymInt | torch.SymFloat):
            described[name] = int(value) if isinstance(value, torch.SymInt) else float(value)
        elif name not in LAUNCH_KEYWORDS:
            described[name] = value
    return described


def _check_only(text: str, inputs: list[Any], written: list[Any], reals: list[float], integers: list[int]) -> None:
    _allocate(text, inputs + written, reals, integers)


_LIBRARY = torch.library.Library("opforge", "DEF")


def _register(name: str, real: Any, fake: Any, *, writes: bool = False) -> None:
    tensors = "Tensor[] inputs, Tensor(a!)[] written" if writes else "Tensor[] inputs"
    schema = f"{name}(str spec, {tensors}, float[] reals, SymInt[] integers) -> {'()' if writes else 'Tensor[]'}"
    # A CUDA graph would replay the value that a scalar on the host had at its capture.
    _LIBRARY.define(schema, tags=[torch.Tag.cudagraph_unsafe] if name.endswith("host_scalars") else [])
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"opforge::{name}", fake, lib=_LIBRARY)


_register("allocate", _allocate, _allocate)
_register("call", _call, _allocate)
_register("call.host_scalars", _call, _allocate)
_register("call_into", _call_into, _check_only, writes=True)
_register("call_into.host_scalars", _call_into, _check_only, writes=True)
