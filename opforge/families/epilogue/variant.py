"""One kernel of an operation: the arrays that a call has, their types, and how they are loaded.

There are too many to list, so each is written when a call first needs it. Its name says all that it is.
"""

import re
from dataclasses import dataclass
from functools import cache

from opforge.families.epilogue.configurations import Tiling
from opforge.families.epilogue.formula import Formula
from opforge.families.epilogue.problem import MOST_MODES, EpilogueProblem
from opforge.families.stages.twin import GROUP
from opforge.generator import Entry, Field, Input, Output, Parameters, Target
from opforge.generator.elements import ELEMENT_TYPES, ElementType

# As templates/epilogue/tile.j2 numbers them.
_ABSENT, _AT_USE, _AFTER_WAIT, _BEFORE_WAIT = range(4)
_REGISTERS_PER_MULTIPROCESSOR = 65536
# What addresses and the like take, beside the data.
_SPARE_REGISTERS = 32
_SPARE_REGISTERS_FOR_X_ALONE = 24
# With fewer partitions, a row's kernel without the loop over rounds is up to 0.25 us slower on an H200.
_SHALLOWEST_ROW_ROUND = 8
_NAME = re.compile(r"(packed|ragged|strided)(_nested)?(_cs)?_(all|by)(\d\d?)_in_(f32|f16|bf16)((?:_and_\w+)?)")
_ARRAY = re.compile(r"(\w+?)_(f32|f16|bf16|s32|s64)(_constant)?")


@dataclass(frozen=True)
class Variant:
    layout: str
    """Along the row, from the quickest: "packed" in aligned groups, "ragged" but adjacent, or "strided"."""
    is_nested: bool
    """It has several loops over rows."""
    streams: bool
    depth: int
    """Partitions in flight; 0 if x has none."""
    is_one_round: bool
    """Those are all the partitions."""
    working: ElementType
    arrays: tuple[tuple[str, ElementType, bool], ...]
    """Those that are optional or may have several types: the name, the type, and whether it is constant."""

    @property
    def is_packed(self) -> bool:
        return self.layout == "packed"

    @property
    def name(self) -> str:
        layout = self.layout + "_nested" * self.is_nested + "_cs" * self.streams
        arrays = [f"_and_{name}_{element}{'_constant' * constant}" for name, element, constant in self.arrays]
        return f"{layout}_{'all' if self.is_one_round else 'by'}{self.depth}_in_{self.working}{''.join(arrays)}"

    @staticmethod
    def named(name: str) -> "Variant | None":
        whole = _NAME.fullmatch(name)
        if whole is None:
            return None
        layout, nested, streams, rounds, depth, working, listed = whole.groups()
        parts = [_ARRAY.fullmatch(part) for part in listed.split("_and_")[1:]]
        arrays = tuple((part[1], ELEMENT_TYPES[part[2]], bool(part[3])) for part in parts if part)
        variant = Variant(
            layout, bool(nested), bool(streams), int(depth), rounds == "all", ELEMENT_TYPES[working], arrays
        )
        return variant if variant.name == name else None


def variant_for(formula: Formula, tiling: Tiling, problem: EpilogueProblem, target: Target | None) -> Variant:
    arrays = tuple(
        (name, problem.tensors[name].element, name in problem.constant and name in formula.fetched)
        for name, (elements, _) in placed_arrays(formula).items()
        if len(elements) > 1 and name in problem.tensors
    )
    depth = 0
    if problem.partitions is not None:
        deepest = _deepest(formula, tiling) if problem.is_packed else 1
        depth = 1
        while depth < deepest and depth < problem.partitions:
            depth *= 2
    is_one_round = depth == problem.partitions and depth >= (_SHALLOWEST_ROW_ROUND if tiling.owns_row else 2)
    is_nested = len(problem.modes) > 1 or problem.layout == "strided"
    # Streaming loads gain up to 8% on a few deep rows, and lose 2% on many.
    streams = depth > 1 and target is not None and 5 * problem.tensors["x"].nbytes < target.l2_bytes
    return Variant(problem.layout, is_nested, streams, depth, is_one_round, problem.rows.working, arrays)


@cache
def placed_arrays(formula: Formula) -> dict[str, tuple[tuple[ElementType, ...], bool]]:
    """Each array that the stages may place among the rows: the types that it may have, and whether it is written."""
    operands = [each for stage in formula.active for each in stage.operands() if isinstance(each, Input | Output)]
    return {each.name: (each.elements, each.writes) for each in operands}


def trait(name: str) -> str:
    return f"k{name.title().replace('_', '')}"


def _most_registers(tiling: Tiling) -> int:
    """Enough are left for a second block, where that leaves room for the row."""
    blocks = 2 if tiling.groups > 4 and tiling.threads == 256 else 1
    return min(tiling.most_registers, _REGISTERS_PER_MULTIPROCESSOR // (blocks * tiling.threads))


def _registers(element: ElementType, groups: int, is_packed: bool = True) -> int:
    return groups * GROUP * (element.size if is_packed else 4) // 4


def _deepest(formula: Formula, tiling: Tiling) -> int:
    """Half of the registers go to partitions in flight. A thread with several groups has company enough with fewer."""
    in_flight = (_most_registers(tiling) + 1) // 2 if tiling.groups == 1 else 32
    return min(16, max(1, in_flight // _registers(formula.input, tiling.groups * formula.halves)))


@cache
def entry_for(formula: Formula, tiling: Tiling, variant: Variant) -> Entry:
    elements = {name: element for name, element, _ in variant.arrays}
    traits, registers = _loading(formula, tiling, variant)
    traits |= {trait(name): name in elements for name in placed_arrays(formula) if trait(name) not in traits}
    traits |= {
        "Working": variant.working,
        "kPacked": variant.is_packed,
        "kAdjacent": variant.layout != "strided",
        "kOneRound": variant.is_one_round,
        "kStreams": variant.streams,
        "kModes": MOST_MODES if variant.is_nested else 1,
        "kDepth": variant.depth,
    }
    struct = "".join(map(str.title, variant.name.split("_")))
    parameters = Parameters(struct, _fields(formula, variant, elements), traits)
    # Without a bound, ptxas takes registers to hoist loads with, and fewer blocks fit.
    bound = min(
        _most_registers(tiling), next(count for count in (64, 80, 128, 168, 255, registers) if count >= registers)
    )
    resident = max(1, min(_REGISTERS_PER_MULTIPROCESSOR // (bound * tiling.threads), 16))
    early = tuple(name for name in formula.fetched if traits[trait(name)] == _BEFORE_WAIT)
    return Entry(
        variant.name,
        "epilogue",
        parameters,
        tiling.threads,
        waits=True,
        resident_blocks=resident,
        cluster=tiling.blocks,
        reads_early=early,
    )


def _loading(formula: Formula, tiling: Tiling, variant: Variant) -> tuple[dict[str, object], int]:
    """When each operand is loaded, how many groups of x at a time, and about the registers that this takes."""
    room = _most_registers(tiling)

    def needed(batch: int) -> int:
        in_flight = _registers(formula.input, batch * formula.halves, variant.is_packed) * max(variant.depth, 1)
        # With no partitions, each loaded element becomes its own value.
        held = GROUP * (tiling.groups + batch * (formula.halves - 1))
        return _SPARE_REGISTERS + (held + in_flight + 2 * variant.depth if variant.depth else max(held, in_flight))

    is_lean = variant.layout != "strided"
    batch = tiling.groups if is_lean else 1
    while batch > 1 and needed(batch) > room:
        batch = batch // 2 if batch % 2 == 0 else 1
    registers = needed(batch) if is_lean else room
    if formula.halves > 1 and tiling.groups >= 4 and variant.is_packed and not (variant.depth or variant.arrays):
        # Room for another row gains more than loads in flight do.
        batch, registers = 1, _SPARE_REGISTERS_FOR_X_ALONE + GROUP * tiling.groups
    traits: dict[str, object] = {"kBatch": batch, **{trait(name): _ABSENT for name in formula.fetched}}
    # A residual comes from memory, and a vector most often from L2, so the residual has the first claim.
    for name, element, is_constant in sorted(variant.arrays, key=lambda array: array[0] != "residual"):
        if name not in formula.fetched:
            continue
        more = _registers(element, tiling.groups * formula.fetched[name], variant.is_packed)
        is_early = registers + more <= room and not tiling.loops and (name == "residual" or tiling.groups <= 2)
        registers += more if is_early else 0
        traits[trait(name)] = (_BEFORE_WAIT if is_constant else _AFTER_WAIT) if is_early else _AT_USE
    return traits, registers


def _fields(formula: Formula, variant: Variant, elements: dict[str, ElementType]) -> list[Field]:
    """Those of absent arrays come last, so that the rest share few lines of the constant cache."""
    modes = MOST_MODES if variant.is_nested else 1
    used = [Field.value(name, "s64") for name in ("rows", "width")]
    used += [Field.value(name, "u32") for name in ("releases_early", "across", "across_multiplier", "across_shift")]
    unused: list[Field] = []
    for name, (possible, is_written) in placed_arrays(formula).items():
        is_used = name in elements or len(possible) == 1
        element = elements.get(name, possible[0] if is_used else variant.working)
        (used if is_used else unused).extend(
            [
                Field.pointer(name, element, writable=is_written),
                Field.value(f"{name}_strides", "s64", modes),
                Field.value(f"{name}_step", "s64"),
            ]
        )
    used += [field for stage in formula.active for field in stage.fields()]
    if variant.is_nested:
        kinds = {"extents": "s64", "multipliers": "u64", "shifts": "u32"}
        used += [Field.value(name, kind, modes - 1) for name, kind in kinds.items()]
    return used + unused
