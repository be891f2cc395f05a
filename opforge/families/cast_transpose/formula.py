"""What a cast-transpose computes: its types, what is fused into it, and how it is scaled."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, Literal

from opforge.errors import ArgumentError, ArgumentTypeError, unknown_name
from opforge.families.activations import BUILT_IN, Activation, activations, is_built_in
from opforge.families.stages.activation import Activate
from opforge.families.stages.base import headers_of
from opforge.families.stages.given_scale import GivenScale
from opforge.families.stages.quantise import Quantise
from opforge.families.switch import switch
from opforge.generator.elements import ELEMENT_TYPES, ElementType, element_type

BLOCK = 128
INPUTS = [ELEMENT_TYPES[name] for name in ("bf16", "f16", "f32")]
FP8 = [ELEMENT_TYPES[name] for name in ("e4m3", "e5m2")]
_TYPES = list(product(INPUTS, FP8 + INPUTS))
_BLOCKS: dict[Any, Literal["square", "vector"]] = {(BLOCK, BLOCK): "square", (1, BLOCK): "vector"}
# The casts keep these, whatever a program registers.
_DIFFERENTIABLE = {name: activation for name, activation in BUILT_IN.items() if activation.derivative}


@dataclass(frozen=True)
class Formula:
    input: ElementType
    output: ElementType
    activation: Activation | None = None
    backward: bool = False
    gated: bool = False
    dbias: bool = False
    block: Literal["square", "vector"] | None = None

    @property
    def name(self) -> str:
        if self.block:
            return f"quantize_transpose_{self.block}_blockwise_{self.input}_{self.output}"
        fused = f"_{'d' * self.backward}{'gated_' * self.gated}{self.activation.name}" if self.activation else ""
        return f"cast_transpose{'_dbias' * self.dbias}{fused}_{self.input}_{self.output}"

    @property
    def activate(self) -> Activate:
        return Activate(self.input, self.output, self.activation)

    @property
    def quantise(self) -> GivenScale:
        return Quantise(self.input, self.output, BLOCK) if self.block else GivenScale(self.input, self.output)

    @property
    def headers(self) -> list[str]:
        """A wide output has an amax too."""
        return [*self.quantise.headers, *headers_of([self.activate]), *["common/derivatives.cuh"] * self.backward]

    @property
    def operands(self) -> int:
        """The tiles that a block reads."""
        return 1 + self.backward + self.gated


@cache
def _built_in() -> dict[str, tuple[Formula, bool]]:
    directions = (False, False), (True, False), (True, True)
    fusions = [(None, False, False), *((f, *direction) for f in _DIFFERENTIABLE.values() for direction in directions)]
    listed = [
        (Formula(*types, f, backward, gated, dbias), place == 4 * number % len(_TYPES))
        for number, ((f, backward, gated), dbias) in enumerate(product(fusions, (False, True)))
        for place, types in enumerate(_TYPES)
    ]
    listed += [(Formula(*types, block=block), True) for block in _BLOCKS.values() for types in product(INPUTS, FP8)]
    return {formula.name: (formula, sampled) for formula, sampled in listed}


def formulas() -> dict[str, tuple[Formula, bool]]:
    """By name, with whether each is in the sample, which has every fusion and every pair of types."""
    users = [Formula(*types, f, dbias=dbias) for f in _registered() for dbias in (False, True) for types in _TYPES]
    # A registered name such as dgelu leaves the built-in operation in its place.
    return _built_in() | {formula.name: (formula, True) for formula in users if formula.name not in _built_in()}


def per_tensor_name(dtype: Any, output: ElementType, activation: Any, backward: bool, gated: Any, dbias: Any) -> str:
    """The operation that `opforge.cast_transpose` runs."""
    known = _DIFFERENTIABLE | {each.name: each for each in _registered() if each.name not in _DIFFERENTIABLE}
    if activation is not None and activation not in list(known):
        raise unknown_name("activation", activation, known)
    function = known.get(activation)
    if switch("gated", gated) and not backward:
        raise ArgumentError("gated=True is a backward pass; pass activation and act_input with it")
    if backward and not (function and function.derivative):
        raise ArgumentError(f"act_input needs an activation with a derivative: {', '.join(_DIFFERENTIABLE)}")
    formula = Formula(*_types(dtype, output, FP8 + INPUTS), function, backward, bool(gated), switch("dbias", dbias))
    if formulas()[formula.name][0] != formula:
        raise ArgumentError(f"{formula.name} is a built-in operation; register {activation} under another name")
    return formula.name


def blockwise_name(dtype: Any, output: ElementType, block: Any) -> str:
    """The operation that `opforge.quantize_blockwise` runs."""
    if not isinstance(block, tuple | list) or tuple(block) not in list(_BLOCKS):
        raise ArgumentError(f"block is {block!r}; it must be {' or '.join(map(str, _BLOCKS))}")
    return Formula(*_types(dtype, output, FP8), block=_BLOCKS[tuple(block)]).name


def _registered() -> list[Activation]:
    return [activation for activation in activations() if not is_built_in(activation)]


def _types(dtype: Any, output: ElementType, outputs: list[ElementType]) -> tuple[ElementType, ElementType]:
    if (element := element_type(dtype, "x")) not in INPUTS:
        raise ArgumentTypeError(f"x holds {element}; it must hold one of {', '.join(map(str, INPUTS))}")
    if output not in outputs:
        raise ArgumentTypeError(f"the output type is {output}; it must be one of {', '.join(map(str, outputs))}")
    return element, output
