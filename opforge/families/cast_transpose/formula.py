"""What a cast-transpose computes: its types, what is fused into it, and how it is scaled."""

from dataclasses import dataclass
from itertools import product
from typing import Literal

from opforge.families.activations import Activation
from opforge.families.quantise import largest
from opforge.families.stages.activation import Activate
from opforge.families.stages.base import headers_of
from opforge.families.stages.scale_rules import Exponent, Ratio, Rule, TwoLevel
from opforge.generator.elements import E2M1, ELEMENT_TYPES, ElementType

TILE = 128
"""The side of a tile, where scales go by blocks or rows."""
INPUTS = tuple(ELEMENT_TYPES[name] for name in ("bf16", "f16", "f32"))
FP8 = tuple(ELEMENT_TYPES[name] for name in ("e4m3", "e5m2"))

Block = tuple[int, int] | Literal["row"]


@dataclass(frozen=True)
class Scaling:
    name: str
    outputs: tuple[ElementType, ...]
    """The first is the default."""
    block: Block | None = None
    """What shares a scale, unless the whole matrix does."""

    @property
    def types(self) -> list[tuple[ElementType, ElementType]]:
        return list(product(INPUTS, self.outputs))


GIVEN = Scaling("given", FP8 + INPUTS)
CURRENT = Scaling("current", FP8)
SQUARE = Scaling("square_blockwise", FP8, (128, 128))
VECTOR = Scaling("vector_blockwise", FP8, (1, 128))
VECTOR64 = Scaling("vector64_blockwise", FP8, (1, 64))
ROW = Scaling("rowwise", FP8, "row")
MX = Scaling("mx", (*FP8, E2M1), (1, 32))
NVFP4 = Scaling("nvfp4", (E2M1,), (1, 16))
SCALINGS = GIVEN, CURRENT, SQUARE, VECTOR, VECTOR64, ROW, MX, NVFP4


@dataclass(frozen=True)
class Formula:
    input: ElementType
    output: ElementType
    scaling: Scaling = GIVEN
    activation: Activation | None = None
    backward: bool = False
    gated: bool = False
    """It is a gate's backward pass. Forwards, the activation itself is a gate."""
    dbias: bool = False

    @property
    def name(self) -> str:
        stem = "cast_transpose" if self.scaling is GIVEN else f"quantize_transpose_{self.scaling.name}"
        fused = f"_{'d' * self.backward}{'gated_' * self.gated}{self.activation.name}" if self.activation else ""
        return f"{stem}{'_dbias' * self.dbias}{fused}_{self.input}_{self.output}"

    @property
    def block(self) -> Block | None:
        return self.scaling.block

    @property
    def length(self) -> int:
        """Of a block, within a tile."""
        return self.block[1] if isinstance(self.block, tuple) else TILE

    @property
    def activate(self) -> Activate:
        return Activate(self.input, self.output, self.activation)

    @property
    def only_casts(self) -> bool:
        """From 16 bits to 8, with nothing fused."""
        return (self.input.size, self.output.size) == (2, 1) and not (self.activation or self.dbias)

    @property
    def is_gate(self) -> bool:
        return self.activate.halves == 2

    @property
    def has_halves(self) -> bool:
        """One of its inputs has."""
        return self.is_gate or self.gated

    @property
    def wraps(self) -> bool:
        """Whether each half of a gated gradient has tiles of its own, which a block that spans the two needs."""
        return self.gated and self.block is not None

    @property
    def tiles_per_block(self) -> int:
        return 2 if self.gated and not self.wraps else 1

    @property
    def rule(self) -> Rule | None:
        """How the scales that multiply v are found, if they are."""
        if self.scaling is GIVEN:
            return None
        if self.scaling is MX:
            return Exponent(self.output)
        if self.scaling is NVFP4:
            return TwoLevel(self.output)
        return Ratio(self.output, largest(self.input), pow2=self.scaling is not CURRENT)

    @property
    def measuring_rule(self) -> Rule | None:
        """That of the scales which span tiles, and so need a first pass over the input."""
        if isinstance(self.rule, TwoLevel):
            return self.rule.of_tensor
        return self.rule if self.scaling in (CURRENT, ROW) else None

    @property
    def has_tensor_scale(self) -> bool:
        return self.scaling in (GIVEN, CURRENT, NVFP4)

    @property
    def maxima(self) -> tuple[str, ...]:
        """The outputs in which tiles gather largest magnitudes."""
        gathered = {
            GIVEN: ("amax",),
            CURRENT: ("amax",),
            ROW: ("scale_inv", "scale_inv_t"),
            NVFP4: ("tensor_scale_inv",),
        }
        return gathered.get(self.scaling, ())

    @property
    def headers(self) -> list[str]:
        found = ["stages/found_scale.cuh"] if self.rule else []
        derivatives = ["common/derivatives.cuh"] if self.backward else []
        return ["common/quantise.cuh", *found, *headers_of([self.activate]), *derivatives]

    @property
    def description(self) -> str:
        f = self.activation and self.activation.name
        if self.gated:
            v = f"[{f}'(a) * x * b, x * {f}(a)] of act_input = [a, b]"
        elif self.backward:
            v = f"x * {f}'(act_input)"
        else:
            v = f"{f}(x)" if f else "x"
        return f"{self._cast}, with v = {v}{'; dbias = v.sum(0)' * self.dbias}"

    @property
    def _cast(self) -> str:
        if self.scaling is GIVEN:
            return f"out = out_t.T = {self.output}(v{' * scale' * (self.output.size == 1)})"
        if self.scaling is CURRENT:
            return f"out = out_t.T = {self.output}(v * s) for one s from its largest magnitude"
        shared = "row" if self.block == "row" else "block of {} x {}".format(*self.block or ())
        return f"{self.output}(v * s) and {self.output}(v.T * s) for an s in each {shared}"
