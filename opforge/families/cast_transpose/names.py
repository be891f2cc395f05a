"""Which cast-transposes are listed, and the way to a formula from a name or from a call's arguments."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any

from opforge.errors import ArgumentError, ArgumentTypeError, unknown_name
from opforge.families.activations import BUILT_IN, Activation, activations, is_built_in
from opforge.families.cast_transpose.formula import (
    CURRENT,
    GIVEN,
    INPUTS,
    SCALINGS,
    SQUARE,
    VECTOR,
    Formula,
    Scaling,
)
from opforge.families.switch import switch
from opforge.generator.elements import ElementType, element_type

Fusion = tuple[Activation | None, bool, bool]
"""A formula's activation, backward and gated."""

# The casts keep these, whatever a program registers.
_DIFFERENTIABLE = {name: activation for name, activation in BUILT_IN.items() if activation.derivative}
_DIRECTIONS = (False, False), (True, False), (True, True)
_FUSIONS: list[Fusion] = [(None, False, False), *((f, *way) for f in _DIFFERENTIABLE.values() for way in _DIRECTIONS)]
_GATES = {name: activation for name, activation in BUILT_IN.items() if activation.gated}
_BY_BLOCK = {scaling.block: scaling for scaling in SCALINGS if scaling.block}

# Between them, these have each fusion with each way of finding scales. The others like them are found by name.
_FUSED_EXAMPLES = (
    "quantize_transpose_current_dbias_dgated_silu_bf16_e5m2",
    "quantize_transpose_rowwise_dbias_dgelu_tanh_bf16_e5m2",
    "quantize_transpose_vector_blockwise_swiglu_bf16_e4m3",
    "quantize_transpose_square_blockwise_dbias_relu_f16_e4m3",
    "quantize_transpose_mx_dbias_dgated_silu_bf16_e4m3",
    "quantize_transpose_nvfp4_srelu_bf16_e2m1",
)
_OTHER_SAMPLES = (
    "cast_transpose_swiglu_bf16_e4m3",
    "quantize_transpose_current_bf16_e4m3",
    "quantize_transpose_rowwise_bf16_e4m3",
    "quantize_transpose_vector64_blockwise_f32_e5m2",
    "quantize_transpose_mx_bf16_e4m3",
    "quantize_transpose_mx_f32_e2m1",
    "quantize_transpose_nvfp4_bf16_e2m1",
)


def listed() -> dict[Formula, bool]:
    """With whether each is in the sample, which has every fusion and every pair of types."""
    users = [
        Formula(*types, GIVEN, f, dbias=dbias)
        for f in _registered()
        for dbias in (False, True)
        for types in GIVEN.types
    ]
    # A registered name such as dgelu leaves the built-in operation in its place.
    return _built_in() | {formula: True for formula in users if formula.name not in _built_in_by_name()}


@cache
def _built_in() -> dict[Formula, bool]:
    formulas = {
        Formula(source, output, GIVEN, *fusion, dbias): place == 4 * number % len(GIVEN.types)
        for number, (fusion, dbias) in enumerate(product(_FUSIONS, (False, True)))
        for place, (source, output) in enumerate(GIVEN.types)
    }
    others = [Formula(*types, GIVEN, _GATES["swiglu"]) for types in GIVEN.types]
    others += [Formula(*types, scaling) for scaling in SCALINGS if scaling is not GIVEN for types in scaling.types]
    formulas |= {each: each.scaling in (SQUARE, VECTOR) or each.name in _OTHER_SAMPLES for each in others}
    return formulas | {formula: True for name in _FUSED_EXAMPLES for formula in _named(name, _FUSIONS + _gates())}


@cache
def _built_in_by_name() -> dict[str, Formula]:
    return {formula.name: formula for formula in _built_in()}


def formula_named(name: str) -> Formula | None:
    """A registered activation takes the place of a gate of its name, and of no other."""
    users: list[Fusion] = [(f, False, False) for f in _registered()]
    return next(_named(name, _FUSIONS + users + _gates()), None)


def _named(name: str, fusions: list[Fusion]) -> Iterator[Formula]:
    if not name.startswith(("cast_transpose_", "quantize_transpose_")):
        return
    for scaling in SCALINGS:
        for source, output in scaling.types:
            if not name.endswith(f"_{source}_{output}"):
                continue
            for fusion, dbias in product(fusions, (False, True)):
                if (formula := Formula(source, output, scaling, *fusion, dbias)).name == name:
                    yield formula


def yields(name: str) -> bool:
    """Whether a user's family may take this name, which the first release did not have."""
    was_released = re.fullmatch(r"quantize_transpose_(square|vector)_blockwise_[^_]+_[^_]+", name)
    return "glu_" in name or (name.startswith("quantize_transpose_") and not was_released)


def per_tensor_name(dtype: Any, output: ElementType | None, recipe: str | None, *fused: Any) -> str:
    """The operation that `opforge.cast_transpose` runs."""
    if recipe is None:
        return _name(dtype, output, GIVEN, "", *fused)
    if recipe != "current":
        raise ArgumentTypeError(f'scale is {recipe!r}; pass a number, an array or "current"')
    return _name(dtype, output, CURRENT, 'with scale="current" ', *fused)


def blockwise_name(dtype: Any, output: ElementType | None, block: Any, *fused: Any) -> str:
    """The operation that `opforge.quantize_blockwise` runs."""
    key = tuple(block) if isinstance(block, list) else block
    if not isinstance(key, tuple | str) or key not in list(_BY_BLOCK):
        raise ArgumentError(f"block is {block!r}; it must be one of {', '.join(map(repr, _BY_BLOCK))}")
    return _name(dtype, output, _BY_BLOCK[key], f"with block={key!r} ", *fused)


def _name(
    dtype: Any,
    output: ElementType | None,
    scaling: Scaling,
    context: str,
    activation: Any,
    backward: bool,
    gated: Any,
    dbias: Any,
) -> str:
    known = _GATES | {f.name: f for f in _registered()} | _DIFFERENTIABLE
    if activation is not None and activation not in list(known):
        raise unknown_name("activation", activation, known)
    function = known.get(activation)
    if switch("gated", gated) and not backward:
        raise ArgumentError("gated=True is a backward pass; pass activation and act_input with it")
    if backward and not (function and function.derivative):
        hint = "; a gate's gradient is that of its function, with gated=True" if function and function.gated else ""
        raise ArgumentError(f"act_input needs an activation with a derivative: {', '.join(_DIFFERENTIABLE)}{hint}")
    if (element := element_type(dtype, "x")) not in INPUTS:
        raise ArgumentTypeError(f"x holds {element}; it must hold one of {', '.join(map(str, INPUTS))}")
    output = output or scaling.outputs[0]
    if output not in scaling.outputs:
        raise ArgumentTypeError(_wrong_output(output, scaling, context))
    formula = Formula(element, output, scaling, function, backward, bool(gated), switch("dbias", dbias))
    if (_built_in_by_name().get(formula.name) or formula_named(formula.name)) != formula:
        raise ArgumentError(f"{formula.name} is a built-in operation; register {activation} under another name")
    return formula.name


def _wrong_output(output: ElementType, scaling: Scaling, context: str) -> str:
    meaning = " (which an array of bytes stands for)" if output.packed > 1 else ""
    message = f"the output type is {output}{meaning}; {context}it must be one of {', '.join(map(str, scaling.outputs))}"
    blocks = [repr(block) for block, other in _BY_BLOCK.items() if output in other.outputs]
    return (
        f"{message}. {output} goes with quantize_blockwise and a block of {' or '.join(blocks)}" if blocks else message
    )


def _gates() -> list[Fusion]:
    return [(gate, False, False) for gate in _GATES.values()]


def _registered() -> list[Activation]:
    return [activation for activation in activations() if not is_built_in(activation)]
