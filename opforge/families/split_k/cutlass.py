"""CUTLASS as a peer."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from opforge.errors import MissingToolError, UnsupportedError
from opforge.families.split_k.formula import Formula
from opforge.families.split_k.problem import SplitKProblem
from opforge.generator import (
    Definition,
    Entry,
    Field,
    Launch,
    Operands,
    Parameters,
    Plan,
    Problem,
    Target,
    Tensor,
    TVTiler,
)

_CUTLASS_OPERATIONS = ("f32_f32_f16", "f32_f32_f32", "f64_f64_f64", "cf32_cf32_cf32", "f32_f32_bf16", "f16_f16_f16")
_CUTLASS_TYPES = {"f16": "cutlass::half_t", "bf16": "cutlass::bfloat16_t", "cf32": "cutlass::complex<float>"}
_TILE_ROWS, _TILE_THREADS_ACROSS = 4, 32


class Cutlass(Definition):
    """CUTLASS's ReduceSplitK kernel, compiled from the headers in the nvidia-cutlass wheel."""

    template = "split_k_cutlass.cu.j2"
    lets_compiler_fuse = True

    def __init__(self, ours: Definition, formula: Formula) -> None:
        if formula.epilogue or formula.types not in _CUTLASS_OPERATIONS:
            raise UnsupportedError(f"CUTLASS has no {ours.name}")
        from cuda.pathfinder import find_nvidia_header_directory

        wheel, cccl = find_spec("cutlass_library"), find_nvidia_header_directory("cccl")
        if wheel is None or wheel.origin is None or cccl is None:
            raise MissingToolError("the cutlass provider needs nvidia-cutlass: install opforge's [cutlass] extra")
        # CUTLASS includes <cccl/cuda/std/...>, which in turn includes <cuda/std/...>.
        self.include_folders = (str(Path(wheel.origin).parent / "source" / "include"), cccl, str(Path(cccl).parent))
        self.name = f"cutlass_{ours.name}"
        self._ours = ours
        self.elements = (formula.workspace, formula.accumulator, formula.output)
        self.cutlass_types = [_CUTLASS_TYPES.get(element.name, element.cuda) for element in self.elements]
        self.bit_exact = formula.accumulator.category == "real"
        self.vector = 16 // formula.workspace.size
        self.configurations = (f"{_TILE_ROWS}x{_TILE_THREADS_ACROSS * self.vector}",)
        fields = [
            *(Field.value(name, "s32") for name in ("m", "n", "partitions")),
            *(Field.value(f"{name}_stride", "s64") for name in ("workspace", "out", "source")),
            Field.value("partition_bytes", "s64"),
            Field.pointer("workspace", formula.workspace),
            Field.pointer("out", formula.output, writable=True),
            Field.pointer("source", formula.output),
            *(Field.value(name, formula.accumulator) for name in ("alpha", "beta")),
        ]
        self._entry = Entry("kernel", "reduce", Parameters("Arguments", fields), _TILE_ROWS * _TILE_THREADS_ACROSS)

    @property
    def operands(self) -> Operands | None:
        return self._ours.operands

    def make_problem(self, **operands: Any) -> Problem:
        return self._ours.make_problem(**operands)

    def entries(self, configuration: str) -> Sequence[Entry]:
        return (self._entry,)

    def tilers(self, configuration: str) -> Mapping[str, TVTiler]:
        return {}

    def check_calls(self) -> Iterable[Mapping[str, Any]]:
        return ()

    def refusal(self, configuration: str, problem: SplitKProblem) -> str | None:
        shape = problem.tensors["out"].shape
        dense = all(tensor == Tensor.dense(tensor.element, tensor.shape) for tensor in problem.tensors.values())
        if len(shape) != 2 or not dense or problem.tensors["workspace"].shape[1:] != shape:
            return "it is run on dense, aligned matrices only"
        if problem.tensors.keys() - {"workspace", "out", "source"}:
            return "it takes no other arrays than workspace, source and out"
        if shape[1] % self.vector:
            return f"n must be a multiple of {self.vector}"
        if shape[0] >= 2**31 or shape[1] > 65535 * _TILE_THREADS_ACROSS * self.vector:
            return "the matrix is past its grid's limits"
        return None

    def plan(self, configuration: str, problem: SplitKProblem, target: Target) -> Plan:
        m, n = problem.tensors["out"].shape
        arguments = {
            **{"m": m, "n": n, "partitions": problem.partitions, **problem.scalars},
            **{f"{name}_stride": n for name in ("workspace", "out", "source")},
            **{name: name if name in problem.tensors else None for name in ("workspace", "out", "source")},
            "partition_bytes": problem.partition_strides["workspace"] * self.elements[0].size,
        }
        grid = (-(-m // _TILE_ROWS), -(-n // (_TILE_THREADS_ACROSS * self.vector)))
        return Plan([Launch(self._entry, grid, arguments, block=(_TILE_THREADS_ACROSS, _TILE_ROWS))] if m * n else [])
