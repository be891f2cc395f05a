"""The kernels' parameters, and their values for one problem."""

from functools import cache
from typing import Any

from opforge.families.modes import divisors
from opforge.families.split_k.configurations import Configuration, Shallow
from opforge.families.split_k.formula import Formula
from opforge.families.split_k.problem import SplitKProblem
from opforge.generator import Entry, Field, Launch, Parameters, Plan
from opforge.generator.parameters import reciprocal
from opforge.generator.tensor import Mode

_TILED = ("workspace", "source", "out", "bias", "weights")
_HALVED = ("workspace", "source", "bias")


def entries_of(formula: Formula, configuration: Configuration) -> dict[str, Entry]:
    return entries(formula, configuration.threads, has_bare_rows=isinstance(configuration, Shallow))


@cache
def entries(formula: Formula, threads: int, *, has_bare_rows: bool = False) -> dict[str, Entry]:
    """From the leanest to the most general: on a small problem, each instruction before the first load shows."""
    plain = [
        Field.value("elements", "s64"),
        Field.value("partition_stride", "s64"),
        Field.pointer("workspace", formula.workspace),
        Field.pointer("out", formula.output, writable=True),
        Field.value("alpha", formula.accumulator),
        Field.value("partitions", "s32"),
        *(field for stage in formula.stages for field in stage.fields()),
    ]
    if formula.gated:
        plain += [Field.value(f"{name}_half", "s64") for name in _HALVED]
    bias = [Field.pointer("bias", formula.accumulator), Field.pointer("narrow_bias", formula.output)]
    width = [Field.value(name, "u32") for name in ("width", "width_multiplier", "width_shift")]
    general = [
        *bias,
        Field.pointer("source", formula.output),
        Field.pointer("alpha_pointer", formula.accumulator),
        Field.pointer("beta_pointer", formula.accumulator),
        Field.value("bias_step", "s64"),
        Field.value("beta", formula.accumulator),
    ]
    rows = [*width, *(Field.value(f"{name}_stride", "u32") for name in _TILED)]
    strided = [
        *general,
        Field.value("shifts", "u32", 2),
        Field.value("multipliers", "u64", 2),
        Field.value("extents", "s64", 2),
        *(Field.value(f"{name}_strides", "s64", 3) for name in _TILED),
    ]
    weights = [Field.pointer("weights", "f32"), Field.value("weights_step", "s64")]

    kinds = {} if formula.gated else {"plain": [], "biased": width + bias}
    if has_bare_rows:
        # The registers that a source and a bias would take cost resident threads, and so bytes in flight.
        kinds["bare_rows"] = rows
    kinds |= {"rows": general + rows, "strided": strided}
    if formula.takes_weights:
        kinds |= {
            "weighted": rows + weights,
            "weighted_rows": general + rows + weights,
            "weighted_strided": strided + weights,
        }
    return {
        name: Entry(name, "reduce", _parameters(name, plain + fields), threads, waits=True, resident_blocks=1)
        for name, fields in kinds.items()
    }


def _parameters(name: str, fields: list[Field]) -> Parameters:
    traits = {
        "kBiased": name not in ("plain", "bare_rows", "weighted"),
        "kGeneral": name not in ("plain", "bare_rows", "biased", "weighted"),
        "kRowStrides": name not in ("plain", "biased"),
        "kStrided": name.endswith("strided"),
        "kWeighted": name.startswith("weighted"),
    }
    return Parameters(name.title().replace("_", ""), fields, traits)


def plan(formula: Formula, configuration: Configuration, problem: SplitKProblem) -> Plan:
    if problem.elements == 0:
        return Plan([])
    offered = entries_of(formula, configuration)
    name = problem.entry(configuration.output_vector)
    if name == "rows" and problem.is_bare and "bare_rows" in offered:
        name = "bare_rows"
    entry = offered[name]
    blocks = -(-problem.elements // configuration.columns)
    shared_bytes = configuration.shared_elements(problem.partitions) * formula.workspace.size
    return Plan([Launch(entry, (blocks,), arguments(formula, problem), shared_bytes)])


def arguments(formula: Formula, problem: SplitKProblem) -> dict[str, Any]:
    modes = [*problem.modes, Mode(1, {}), Mode(1, {})][:3]
    pointers = {name: name if name in problem.tensors else None for name in (*_TILED, "alpha", "beta")}
    narrow = "bias" in problem.tensors and problem.tensors["bias"].element is not formula.accumulator
    values: dict[str, Any] = {
        **pointers,
        **{f"{name}_pointer": pointer for name, pointer in pointers.items()},
        **problem.scalars,
        **{f"{name}_half": problem.halves.get(name, 0) for name in _HALVED},
        **{f"{name}_stride": modes[1].strides.get(name, 0) for name in _TILED},
        **{f"{name}_strides": [mode.strides.get(name, 0) for mode in modes] for name in _TILED},
        "elements": problem.elements,
        "partitions": problem.partitions,
        "partition_stride": problem.partition_strides["workspace"],
        "weights_step": problem.partition_strides.get("weights"),
        "bias": None if narrow else pointers["bias"],
        "narrow_bias": "bias" if narrow else None,
        "bias_step": modes[0].strides.get("bias", 0),
        "width": modes[0].extent,
        **divisors(modes[:2]),
    }
    values["width_multiplier"], values["width_shift"] = reciprocal(max(modes[0].extent, 1), 32)
    return values
