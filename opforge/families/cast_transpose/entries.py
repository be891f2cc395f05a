"""The kernels of a cast-transpose, and their parameters."""

from functools import cache
from typing import NamedTuple

from opforge.families.cast_transpose.configurations import Configuration
from opforge.families.cast_transpose.formula import NVFP4, Formula
from opforge.families.cast_transpose.problem import MOST_MODES, Grouping
from opforge.families.stages.scale_layouts import STEPS
from opforge.generator import Entry, Field, Parameters

SCALES = ("scale_inv", "scale_inv_t")
SWEEP_THREADS = 128
# These two fix the order in which dbias is added.
BAND = 64
FINISH_TILE = 8, 32
# On a multiprocessor. Left alone, ptxas takes the registers of two, which is 15% slower.
_OVERLAPPING_BLOCKS = 4
# Conversions to e2m1 keep a multiprocessor busy, and a fourth block to hide the loads behind them gains 4%.
_PACKED_BLOCKS = 4
# The most that spill nothing. Left alone, ptxas gives every tile the registers of the few that span groups.
_THREADS_WITH_OFFSETS = 1024
_ROW_THREADS_WITH_OFFSETS = 768
_GROUPINGS: tuple[Grouping, ...] = ("", "stacked", "offsets")
_OFFSETS = Field.pointer("offsets", "s32"), Field.value("offsets_pitch", "s64"), Field.value("groups", "u32")


class Variant(NamedTuple):
    """What a kernel that works on tiles is compiled for."""

    layout: str
    grouping: Grouping = ""
    is_turned: bool = False
    """Only dbias tells a turned problem from any other."""

    @property
    def name(self) -> str:
        return "_".join(filter(None, (self.layout, self.grouping, "turned" * self.is_turned)))


@cache
def entries(formula: Formula, tiling: Configuration) -> dict[str, Entry]:
    """Those for one matrix. The others are compiled from files of their own."""
    kernels = [cast(formula, tiling, Variant(layout)) for layout in _layouts(tiling)]
    if formula.measuring_rule:
        kernels += [measure(formula, tiling, Variant(layout)) for layout in _layouts(tiling)]
    if formula.maxima:
        kernels.append(_sweep(formula, "clear"))
    if formula.maxima and formula.block:
        kernels.append(_sweep(formula, "invert"))
    if formula.dbias:
        kernels.append(finish(formula, ""))
    return {entry.name: entry for entry in kernels}


def entry_named(formula: Formula, tiling: Configuration, name: str) -> Entry | None:
    kernels = list(entries(formula, tiling).values())
    if not tiling.halo:
        turns = (False, True) if formula.dbias else (False,)
        variants = [
            Variant(layout, grouping, turn) for layout in _layouts(tiling) for grouping in _GROUPINGS for turn in turns
        ]
        functions = (cast, measure) if formula.measuring_rule else (cast,)
        kernels += [function(formula, tiling, variant) for function in functions for variant in variants]
    if formula.dbias:
        kernels += [finish(formula, grouping) for grouping in _GROUPINGS]
    return next((entry for entry in kernels if entry.name == name), None)


def _layouts(tiling: Configuration) -> tuple[str, ...]:
    if tiling.halo:
        return ("ragged",)
    return ("aligned", "ragged", "strided") if tiling.vector == 1 else ("aligned", "ragged")


@cache
def cast(formula: Formula, tiling: Configuration, variant: Variant) -> Entry:
    parameters, resident = _parameters(formula, tiling, variant), _resident_blocks(formula, tiling, variant)
    return Entry(variant.name, "cast", parameters, tiling.threads, waits=True, resident_blocks=resident)


@cache
def measure(formula: Formula, tiling: Configuration, variant: Variant) -> Entry:
    """It writes no matrix, so one kernel serves aligned and ragged ones."""
    variant = Variant("strided" if variant.layout == "strided" else "ragged", variant.grouping)
    parameters = _parameters(formula, tiling, variant)
    resident = 1 if variant.layout == "strided" else None
    return Entry(f"measure_{variant.name}", "measure", parameters, tiling.threads, waits=True, resident_blocks=resident)


def _resident_blocks(formula: Formula, tiling: Configuration, variant: Variant) -> int | None:
    """Arithmetic gains from the fewer registers and more blocks that ptxas picks when it is left alone."""
    if tiling.halo:
        return _OVERLAPPING_BLOCKS
    if formula.output.packed > 1 and tiling.vector == 8 and variant.layout == "aligned" and not formula.dbias:
        return _PACKED_BLOCKS
    if variant == Variant("aligned", "offsets") and tiling.vector == 8 and formula.only_casts:
        return (_ROW_THREADS_WITH_OFFSETS if formula.block else _THREADS_WITH_OFFSETS) // tiling.threads
    has_arithmetic = formula.backward or formula.is_gate or formula.block
    would_spill = (
        variant.layout == "strided"
        or formula.output.size > 1
        or (formula.wraps and tiling.vector == 1)
        or (variant.layout == "ragged" and formula.dbias and formula.gated)
    )
    return None if has_arithmetic and not would_spill else 1


@cache
def _parameters(formula: Formula, tiling: Configuration, variant: Variant) -> Parameters:
    traits = {
        "kAligned": variant.layout == "aligned",
        "kStrided": variant.layout == "strided",
        "kTurned": variant.is_turned,
        **_group_traits(variant.grouping),
    }
    fields = [*_matrix_fields(formula, variant.layout == "strided"), *_scale_fields(formula)]
    if formula.dbias:
        fields += [Field.pointer("scratch", "f32", writable=True), Field.value("width", "s64")]
    if tiling.fetches_split_sectors:
        fields.append(Field.value("fetches_sectors", "bool"))
    # These come last, so that a kernel for one matrix reads fewer lines of the constant cache.
    pitches = [Field.value(f"{field.name}_pitch", "s64") for field in fields if field.is_pointer]
    groups = [Field.value(name, "u32") for name in ("down_multiplier", "down_shift")]
    return Parameters(_struct(variant.name), [*fields, *pitches, *groups, *_OFFSETS], traits)


def _struct(name: str) -> str:
    return name.title().replace("_", "")


def _group_traits(grouping: Grouping) -> dict[str, bool]:
    return {"kStacked": grouping == "stacked", "kHasOffsets": grouping == "offsets"}


def _matrix_fields(formula: Formula, strided: bool) -> list[Field]:
    inputs = ["x", "act_input"] if formula.backward else ["x"]
    fields = [
        *(Field.value(name, "u32") for name in ("strip_log2", "tiles_across", "across_multiplier", "across_shift")),
        *(Field.value(name, "s64") for name in ("m", "n")),
        *(Field.pointer(name, formula.input) for name in inputs),
        *(Field.value(f"{name}_strides", "s64", 1 + MOST_MODES if strided else 1) for name in (*inputs, "out")),
        *(Field.pointer(name, formula.output, writable=True) for name in ("out", "out_t")),
        Field.value("out_t_strides", "s64", 2),
    ]
    if formula.has_halves:
        fields += [Field.value(f"{name}_half", "s64") for name in (inputs[-1], "out", "out_t")]
    if strided:
        kinds = {"extents": "s64", "multipliers": "u64", "shifts": "u32"}
        fields += [Field.value(name, kind, MOST_MODES - 1) for name, kind in kinds.items()]
        fields.append(Field.value("row_modes", "s32"))
    return [*fields, Field.value("tiles_down", "u32")]


def _scale_fields(formula: Formula) -> list[Field]:
    fields = list(formula.rule.fields) if formula.rule else []
    if formula.has_tensor_scale:
        fields += [Field.value("scale", "f32"), Field.pointer("scale_pointer", "f32")]
    if formula.scaling is NVFP4:
        fields += [Field.pointer("tensor_scale_inv", "f32", writable=True), Field.value("is_measured", "bool")]
    if not formula.block:
        written = [Field.pointer(name, "f32", writable=True) for name in ("amax", "scale_inv")]
        return [*fields, Field.pointer("noop", "f32"), *written]
    assert formula.rule
    for name in SCALES:
        fields += [formula.rule.pointer(name), Field.value(f"{name}_steps", "s64", STEPS)]
        fields += [Field.value(f"{name}_{extent}", "s64") for extent in ("lines", "blocks")]
        fields.append(Field.value(f"{name}_run", "s32"))
    return fields


def _sweep(formula: Formula, function: str) -> Entry:
    fields = [Field.pointer("noop", "f32"), Field.value("m", "s64"), *_OFFSETS]
    for name in formula.maxima:
        fields.append(Field.pointer(name, "f32", writable=True))
        fields += [Field.value(f"{name}_{part}", "s64") for part in ("size", "lines", "pitch", "stride")]
    if formula.rule:
        fields += formula.rule.fields
    return Entry(function, function, Parameters(function.title(), fields), SWEEP_THREADS, waits=True)


@cache
def finish(formula: Formula, grouping: Grouping) -> Entry:
    fields = [
        *(Field.pointer(name, "f32") for name in ("scratch", "noop")),
        Field.pointer("dbias", formula.input, writable=True),
        *(Field.value(name, "s64") for name in ("bands", "width", "dbias_stride", "dbias_pitch", "scratch_pitch", "m")),
        *_OFFSETS,
        Field.value("blocks_per_group", "u32"),
    ]
    name = f"finish_{grouping}" if grouping else "finish"
    parameters = Parameters(_struct(name), fields, _group_traits(grouping))
    return Entry(name, "finish", parameters, FINISH_TILE[0] * FINISH_TILE[1], waits=True, resident_blocks=1)
