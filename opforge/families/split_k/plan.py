"""The kernels' parameters, and their values for one problem."""

from functools import cache
from typing import Any

from opforge.families.split_k.configurations import Configuration
from opforge.families.split_k.problem import SplitKProblem, Types
from opforge.generator import Entry, Field, Launch, Parameters, Plan
from opforge.generator.parameters import reciprocal
from opforge.generator.tensor import Mode

_TILED = ("workspace", "source", "out")


@cache
def entries(types: Types, threads: int) -> dict[str, Entry]:
    plain = [
        Field.value("elements", "s64"),
        Field.value("partition_stride", "s64"),
        Field.pointer("workspace", types.workspace),
        Field.pointer("out", types.output, writable=True),
        Field.value("alpha", types.accumulator),
        Field.value("partitions", "s32"),
    ]
    epilogue = [
        Field.value("beta", types.accumulator),
        Field.pointer("source", types.output),
        Field.pointer("alpha_pointer", types.accumulator),
        Field.pointer("beta_pointer", types.accumulator),
    ]
    rows = [
        Field.value(name, "u32")
        for name in ("width", "width_multiplier", "width_shift", *(f"{name}_stride" for name in _TILED))
    ]
    strided = [
        Field.value("shifts", "u32", 2),
        Field.value("multipliers", "u64", 2),
        Field.value("extents", "s64", 2),
        *(Field.value(f"{name}_strides", "s64", 3) for name in _TILED),
    ]
    return {
        name: Entry(name, "reduce", Parameters(name.capitalize(), plain + more), threads, waits=True, resident_blocks=1)
        for name, more in (("plain", []), ("rows", epilogue + rows), ("strided", epilogue + strided))
    }


def plan(types: Types, configuration: Configuration, problem: SplitKProblem) -> Plan:
    if problem.elements == 0:
        return Plan([])
    addressing = problem.addressing(configuration.output_vector)
    arguments: dict[str, Any] = {
        "elements": problem.elements,
        "partitions": problem.partitions,
        "partition_stride": problem.partition_stride,
        **problem.scalars,
        **{name: name if name in problem.tensors else None for name in _TILED},
        **{f"{name}_pointer": name if name in problem.tensors else None for name in problem.scalars},
    }
    modes = [*problem.modes, Mode(1, {}), Mode(1, {})][:3]
    if addressing == "rows":
        columns, rows, _ = modes
        arguments["width"] = columns.extent
        arguments["width_multiplier"], arguments["width_shift"] = reciprocal(columns.extent, 32)
        arguments |= {f"{name}_stride": rows.strides.get(name, 0) for name in _TILED}
    elif addressing == "strided":
        arguments["extents"] = [mode.extent for mode in modes[:2]]
        arguments["multipliers"], arguments["shifts"] = zip(*(reciprocal(m.extent, 64) for m in modes[:2]), strict=True)
        arguments |= {f"{name}_strides": [mode.strides.get(name, 0) for mode in modes] for name in _TILED}
    blocks = -(-problem.elements // configuration.columns)
    shared_bytes = configuration.shared_elements(problem.partitions) * types.workspace.size
    return Plan([Launch(entries(types, configuration.threads)[addressing], (blocks,), arguments, shared_bytes)])
