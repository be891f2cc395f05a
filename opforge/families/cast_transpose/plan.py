"""The kernels' parameters, and their values for one problem."""

from functools import cache
from typing import Any

from opforge.families.cast_transpose.configurations import Configuration
from opforge.families.cast_transpose.formula import Formula
from opforge.families.cast_transpose.problem import BY_ROW, MOST_MODES, CastProblem
from opforge.families.modes import divisors
from opforge.generator import Entry, Field, Launch, Parameters, Plan, Target
from opforge.generator.parameters import reciprocal
from opforge.generator.tensor import Mode

# These two fix the order in which dbias is added.
BAND = 64
FINISH_TILE = 8, 32
# Where only out_t is ragged, going down first lets the two parts of its split sectors meet in L2: up to 10% quicker.
_RAGGED_GROUP = 64
# On a multiprocessor. Left alone, ptxas takes the registers of two, which is 15% slower.
_OVERLAPPING_BLOCKS = 4
_SCALES = ("scale_inv", "scale_inv_t")


@cache
def entries(formula: Formula, tiling: Configuration) -> dict[str, Entry]:
    listed, extra = {}, [Field.value("fetches_sectors", "bool")] * tiling.fetches_split_sectors
    names = ("aligned", "ragged", "strided") if tiling.vector == 1 else ("aligned", "ragged")
    for name in ("ragged",) if tiling.halo else names:
        traits = {"kAligned": name == "aligned", "kStrided": name == "strided"}
        parameters = Parameters(name.title(), [*_fields(formula, name == "strided"), *extra], traits)
        # Arithmetic gains from the fewer registers and more blocks that ptxas picks when it is left alone. It
        # then spills in the kernels with wide outputs.
        resident = None if name != "strided" and formula.output.size == 1 and (formula.backward or formula.block) else 1
        if name == "ragged" and formula.dbias and formula.gated:  # These spill too.
            resident = 1
        resident = _OVERLAPPING_BLOCKS if tiling.halo else resident
        listed[name] = Entry(name, "cast", parameters, tiling.threads, waits=True, resident_blocks=resident)
    if not formula.block:
        listed["clear"] = Entry(
            "clear", "clear", Parameters("Clear", [Field.pointer("amax", "f32", writable=True)]), 1, waits=True
        )
    if formula.dbias:
        fields = [
            *(Field.pointer(name, "f32") for name in ("scratch", "noop")),
            Field.pointer("dbias", formula.input, writable=True),
            *(Field.value(name, "s64") for name in ("bands", "width", "dbias_stride")),
        ]
        listed["finish"] = Entry(
            "finish",
            "finish",
            Parameters("Finish", fields),
            FINISH_TILE[0] * FINISH_TILE[1],
            waits=True,
            resident_blocks=1,
        )
    return listed


def _fields(formula: Formula, strided: bool) -> list[Field]:
    inputs = ["x", "act_input"] if formula.backward else ["x"]
    fields = [
        *(Field.value(name, "u32") for name in ("group_log2", "tiles_across", "across_multiplier", "across_shift")),
        *(Field.value(name, "s64") for name in ("m", "n")),
        *(Field.pointer(name, formula.input) for name in inputs),
        *(Field.value(f"{name}_strides", "s64", 1 + MOST_MODES if strided else 1) for name in (*inputs, "out")),
        *(Field.pointer(name, formula.output, writable=True) for name in ("out", "out_t")),
        Field.value("out_t_strides", "s64", 2),
    ]
    if strided:
        kinds = {"extents": "s64", "multipliers": "u64", "shifts": "u32"}
        fields += [Field.value(name, kind, MOST_MODES - 1) for name, kind in kinds.items()]
        fields.append(Field.value("row_modes", "s32"))
    if formula.block:
        fields += [Field.pointer(name, "f32", writable=True) for name in _SCALES]
        fields += [Field.value(f"{name}_strides", "s64", 2) for name in _SCALES]
        return [*fields, Field.value("epsilon", "f32"), Field.value("scale_mask", "s32")]
    fields += [Field.pointer(name, "f32") for name in ("noop", "scale_pointer")]
    fields += [Field.pointer(name, "f32", writable=True) for name in ("amax", "scale_inv", "scratch")]
    return [*fields, Field.value("scale", "f32")]


def plan(formula: Formula, tiling: Configuration, problem: CastProblem, target: Target) -> Plan:
    tensors, listed, m, n = problem.tensors, entries(formula, tiling), problem.m, problem.n
    if formula.block and m * n == 0:
        return Plan([])
    # An empty problem still gets one block, which writes scale_inv.
    down, across = (-(-(m + tiling.halo) // tiling.rows), -(-(n + tiling.halo) // tiling.columns)) if m * n else (1, 1)
    goes_down = problem.entry == "ragged" and tiling.vector > 1 and not tiling.halo
    group = 1
    while goes_down and group < _RAGGED_GROUP and 2 * group <= down:
        group *= 2
    bands, width = -(-m // BAND), n * (1 + formula.gated)
    scratch_bytes = formula.dbias * bands * width * 4
    modes = (problem.modes + [Mode(1, {})] * MOST_MODES)[: MOST_MODES if problem.is_strided else 1]
    names = (*BY_ROW, "out_t", *_SCALES, "noop", "dbias")
    arguments: dict[str, Any] = {
        **{name: name if name in tensors else None for name in names},
        **{f"{name}_strides": tensors[name].strides if name in tensors else 0 for name in names},
        **{
            f"{name}_strides": [
                *tensors[name].strides[-1:] * problem.is_strided,
                *(mode.strides.get(name, 0) for mode in modes),
            ]
            for name in BY_ROW
            if name in tensors
        },
        **problem.scalars,
        **{
            "m": m,
            "n": n,
            "bands": bands,
            "width": width,
            "tiles_across": across,
            "group_log2": group.bit_length() - 1,
        },
        "amax": "amax" if m * n else None,
        "scale_pointer": "scale" if "scale" in tensors else None,
        "scratch": "scratch" if scratch_bytes else None,
        # Up to 20% quicker where the blocks that share a sector come far apart, and a little slower elsewhere.
        "fetches_sectors": problem.entry == "ragged" and not target.keeps_in_l2(problem.output_bytes),
        "row_modes": len(problem.modes),
        **divisors(modes[:-1]),
    }
    arguments["across_multiplier"], arguments["across_shift"] = reciprocal(across, 32)
    launches = [Launch(listed["clear"], (1,), {"amax": "amax"})] if problem.clears_amax else []
    grid = (-(-down // group) * group * across,)
    entry = listed["ragged" if tiling.halo else problem.entry]
    launches.append(Launch(entry, grid, arguments, tiling.shared_bytes(formula)))
    if formula.dbias and width:
        arguments = arguments | {"dbias_stride": tensors["dbias"].strides[0]}
        launches.append(
            Launch(listed["finish"], (-(-width // FINISH_TILE[0]),), arguments, 4 * listed["finish"].threads)
        )
    return Plan(launches, scratch_bytes)
