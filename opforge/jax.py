"""Calls on JAX arrays, eager or inside `jit`. Each is a callback, to which XLA gives its buffers and its stream."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from opforge.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from opforge.generator import Definition, Scalar, Tensor, element_type
from opforge.generator.contract import declared_operands
from opforge.generator.elements import array_element
from opforge.manifest import tuning
from opforge.manifest.call import LAUNCH_KEYWORDS, Argument, Call, argument_names, device_for_host_arrays
from opforge.manifest.dispatch import Args, Dispatcher, Keywords
from opforge.manifest.printing import result_class
from opforge.manifest.stamp import recent_stamp
from opforge.runtime.arrays import describe, library_of
from opforge.runtime.device import host_is_forced, open_device
from opforge.runtime.libraries.for_raw import RawArray
from opforge.runtime.libraries.protocols import HOST_DEVICES, address_in, export
from opforge.runtime.loan import can_borrow

__all__: list[str] = []

_LIBM = ctypes.CDLL("libm.so.6")
_DEFAULT_FLOATING_ENVIRONMENT = ctypes.c_void_p(-1)
_MOST_PROGRAMS = 1024
# XLA compiles a program for each value of a Python number. After this many, a scalar goes as an array if it can.
_MOST_VALUES = 4
_values_seen: dict[tuple[Definition, str], set[Any]] = defaultdict(set)


class _Fixed:
    """A call's arguments other than its arrays, as a cache's key."""

    def __init__(self, values: Keywords) -> None:
        self.values = values
        self._text = repr(values)  # It tells 1 from True and 0.0 from -0.0, and takes a list.

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fixed) and other._text == self._text


def call(dispatcher: Dispatcher, args: Args, keywords: Keywords) -> Any:
    definition = dispatcher.definition
    names = _names(definition, len(args), tuple(keywords))
    arrays, fixed, foreign = {}, {}, {}
    for name, value in zip(names, (*args, *keywords.values()), strict=True):
        if value is None:
            continue
        if isinstance(value, jax.Array):
            arrays[name] = value
        elif isinstance(value, np.ndarray) and not definition.writes(name):
            describe(name, value)  # Refuses what any call would.
            arrays[name] = value
        elif not isinstance(value, int | float | str) and (library_of(value) or can_borrow(value)):
            foreign[name] = value
        elif _keeps_changing(definition, name, value):
            _checked(definition, dict(zip(names, (*args, *keywords.values()), strict=True)))
            arrays[name] = np.asarray(value, element_type(_scalars(definition)[name].element).dtype)
        else:
            fixed[name] = value
    if foreign:
        made = _with_foreign(dispatcher, arrays, fixed, foreign)
    else:
        made = _program(dispatcher, _Fixed(fixed), recent_stamp(), host_is_forced())(arrays)
    results = [made.get(name) for name in definition.outputs]
    return results[0] if len(results) == 1 else result_class(definition)(*results)


@lru_cache(maxsize=_MOST_PROGRAMS)
def _names(definition: Definition, positional_count: int, keywords: tuple[str, ...]) -> list[str]:
    return argument_names(definition, (None,) * positional_count, dict.fromkeys(keywords))


@lru_cache(maxsize=_MOST_PROGRAMS)
def _scalars(definition: Definition) -> dict[str, Scalar]:
    return {each.name: each for each in declared_operands(definition) or () if isinstance(each, Scalar)}


def _keeps_changing(definition: Definition, name: str, value: Any) -> bool:
    """A zero stays a number, since it may stand for an operand that is absent."""
    scalar = _scalars(definition).get(name)
    if not (scalar and scalar.or_array and type(value) in (int, float) and value):
        return False
    seen = _values_seen[definition, name]
    if len(seen) < _MOST_VALUES:
        seen.add(value)
    return value not in seen


@lru_cache(maxsize=_MOST_PROGRAMS)
def _program(dispatcher: Dispatcher, fixed: _Fixed, *settings: object) -> Callable[..., dict[str, Any]]:
    return jax.jit(_without_gradient(dispatcher.definition, partial(_staged, dispatcher, fixed.values, {})))


def _with_foreign(dispatcher: Dispatcher, arrays: Keywords, fixed: Keywords, foreign: Keywords) -> dict[str, Any]:
    """XLA does not know that a team or another library's array is in use, so the call ends before it returns."""
    arrays = jax.device_put(arrays)
    if any(isinstance(array, jax.core.Tracer) for array in (*arrays.values(), jax.numpy.add(0, 0))):
        raise ArgumentTypeError(
            f"JAX is tracing this call, so it cannot take {next(iter(foreign))}; call it outside jit"
        )
    for name, value in foreign.items():
        if (array := describe(name, value)) and array.ordinal is not None and not array.home:
            open_device(array.ordinal).synchronize()
    made = jax.block_until_ready(_staged(dispatcher, fixed, foreign, arrays))
    jax.effects_barrier()
    return made | foreign


def _without_gradient(definition: Definition, function: Callable[..., Any]) -> Callable[..., Any]:
    def refuse(*arguments: Any) -> None:
        raise ArgumentError(f"{definition.name} has no derivative; use jax.lax.stop_gradient or jax.custom_vjp")

    wrapped = jax.custom_jvp(lambda arrays: function(arrays))
    wrapped.defjvp(refuse)
    return wrapped


def _staged(dispatcher: Dispatcher, fixed: Keywords, foreign: Keywords, arrays: Keywords) -> dict[str, Any]:
    """Checks the call, and puts it into the program that JAX is tracing. Gives the outputs by name."""
    definition = dispatcher.definition
    arrays = {name: _as_operand(definition, name, array) for name, array in arrays.items()}
    problem = _checked(definition, {**arrays, **fixed, **foreign})
    updated = [name for name in arrays if definition.writes(name)]
    inputs = {name: _tensor(name, array) for name, array in arrays.items() if name not in updated}
    outputs = {name: tensor for name, tensor in problem.tensors.items() if name not in inputs and name not in foreign}
    # An array that is updated is an input too, with the same buffer. One that is left out starts at 0.
    starts = {name: jax.numpy.zeros(**_shape(outputs[name])) for name in definition.updated if name in outputs}
    starts |= {name: arrays[name] for name in updated}
    configurations, scratch_bytes = _choices(definition, problem, fixed)
    if scratch_bytes:
        outputs["scratch"] = Tensor.dense("s8", (scratch_bytes,))
    launch = buffer_callback(
        _Launch(dispatcher, {**fixed, **foreign}, inputs, outputs, configurations),
        [jax.ShapeDtypeStruct(**_shape(tensor)) for tensor in outputs.values()],
        has_side_effect=bool(foreign),
        vmap_method="sequential",
        input_output_aliases={len(inputs) + place: list(outputs).index(name) for place, name in enumerate(starts)},
        command_buffer_compatible=not foreign,
    )
    made = dict(zip(outputs, launch(*(arrays[name] for name in inputs), *starts.values()), strict=True))
    return {name: _varying_with(arrays.values(), made[name]) for name in definition.outputs if name in made}


def _varying_with(inputs: Iterable[Any], output: Any) -> Any:
    """Under `shard_map`, JAX would take a callback's output to be the same on every device. XLA folds this away."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        for array in inputs:
            never = jax.numpy.zeros_like(array, bool, shape=())
            output = jax.lax.select(never, output, output)
    return output


def _as_operand(definition: Definition, name: str, array: Any) -> Any:
    scalar = _scalars(definition).get(name)
    if definition.writes(name) and not (name in definition.updated and name in definition.outputs):
        raise ArgumentError(f"{name} is read-only, as every JAX array is; leave it out")
    if scalar and not scalar.or_array:
        raise ArgumentTypeError(f"{name} must be a Python number; under jit, make it a static argument")
    # A Python number that has passed through jit has no type of its own.
    return array.astype(element_type(scalar.element).dtype) if scalar and jax.typeof(array).weak_type else array


def _checked(definition: Definition, given: Keywords) -> Any:
    """The family's problem."""
    own = {name: value for name, value in given.items() if name not in LAUNCH_KEYWORDS and value is not None}
    for name, value in own.items():
        if isinstance(value, jax.Array):
            own[name] = _tensor(name, value)
        elif array := describe(name, value):
            own[name] = array.tensor
        elif can_borrow(value):
            own[name] = export(name, value, -1).tensor
    return definition.problem(**own)


def _tensor(name: str, array: Any) -> Tensor:
    return Tensor.dense(array_element(array.dtype, name), array.shape)


def _shape(tensor: Tensor) -> dict[str, Any]:
    if not tensor.is_dense:
        raise ArgumentTypeError(f"an output would have the strides {tensor.strides}, and JAX's arrays are dense")
    if jax.dtypes.canonicalize_dtype(tensor.element.dtype) != tensor.element.dtype:
        raise ArgumentTypeError(f"the output is {tensor.element}, which JAX holds only with jax_enable_x64")
    return {"shape": tensor.shape, "dtype": tensor.element.dtype}


def _choices(definition: Definition, problem: Any, fixed: Keywords) -> tuple[dict[int | None, Any], int]:
    """The configuration for each GPU that the program may run on, and for the host; and scratch enough for any."""
    named, _ = Call(definition, tuple(Argument(*item) for item in fixed.items()), 0).launch_options()
    if named is not None and (reason := definition.refusal(named, problem)):
        raise UnsupportedError(f"config {named} cannot run this problem: {reason}")
    gpus = [device.local_hardware_id for device in jax.local_devices() if device.platform == "gpu"]
    targets = {None: device_for_host_arrays().target} | {gpu: open_device(gpu).target for gpu in gpus}
    chosen = {gpu: named or tuning.tuned_or_default(definition, problem, target) for gpu, target in targets.items()}
    scratch_bytes = max(definition.plan(chosen[gpu], problem, target).scratch_bytes for gpu, target in targets.items())
    return {gpu: str(configuration) for gpu, configuration in chosen.items()}, scratch_bytes


@dataclass(eq=False)
class _Launch:
    """The callback. XLA may capture it into a CUDA graph, and then calls it only when the buffers move."""

    dispatcher: Dispatcher
    others: Keywords
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    configurations: dict[int | None, Any]

    def __call__(self, context: Any, outputs: list[Any], *inputs: Any) -> None:
        device_type, number = inputs[0].__dlpack_device__()
        gpu = None if device_type in HOST_DEVICES else number

        def scratch(name: str, tensor: Tensor) -> RawArray:
            return RawArray(tensor, address_in(outputs[-1].__dlpack__()), gpu, scratch)

        keywords = dict(self.others)
        for tensors, buffers in ((self.inputs, inputs), (self.outputs, outputs)):
            for (name, tensor), buffer in zip(tensors.items(), buffers, strict=False):
                keywords[name] = RawArray(tensor, address_in(buffer.__dlpack__()), gpu, scratch)
        keywords.pop("scratch", None)
        keywords["config"] = self.configurations.get(gpu)
        if gpu is None:
            with _keeping_subnormals():
                self.dispatcher.call((), keywords, None)
        else:
            self.dispatcher.call((), keywords, context.stream)


@contextmanager
def _keeping_subnormals() -> Iterator[None]:
    """XLA's threads flush them to zero, and so would the emulator on such a thread."""
    theirs = ctypes.create_string_buffer(64)
    _LIBM.fegetenv(theirs)
    _LIBM.fesetenv(_DEFAULT_FLOATING_ENVIRONMENT)
    try:
        yield
    finally:
        _LIBM.fesetenv(theirs)
