"""What other libraries offer for the same job."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from opforge.errors import MissingToolError, UnsupportedError
from opforge.families.split_k.problem import SplitKProblem, Types
from opforge.generator import Definition, Entry, Field, Launch, Parameters, Plan, Target, Tensor, TVTiler

_CUTLASS_OPERATIONS = ("f32_f32_f16", "f32_f32_f32", "f64_f64_f64", "cf32_cf32_cf32", "f32_f32_bf16", "f16_f16_f16")
_CUTLASS_TYPES = {"f16": "cutlass::half_t", "bf16": "cutlass::bfloat16_t", "cf32": "cutlass::complex<float>"}
_TILE_ROWS, _TILE_THREADS_ACROSS = 4, 32


class Cutlass(Definition):
    """CUTLASS's ReduceSplitK kernel, compiled from the headers in the nvidia-cutlass wheel."""

    template = "split_k_cutlass.cu.j2"

    def __init__(self, ours: Definition, types: Types) -> None:
        if str(types) not in _CUTLASS_OPERATIONS:
            raise UnsupportedError(f"CUTLASS has no {ours.name}")
        from cuda.pathfinder import find_nvidia_header_directory

        wheel, cccl = find_spec("cutlass_library"), find_nvidia_header_directory("cccl")
        if wheel is None or wheel.origin is None or cccl is None:
            raise MissingToolError("the cutlass provider needs nvidia-cutlass: install opforge's [cutlass] extra")
        # CUTLASS includes <cccl/cuda/std/...>, which in turn includes <cuda/std/...>.
        self.include_folders = (str(Path(wheel.origin).parent / "source" / "include"), cccl, str(Path(cccl).parent))
        self.name, self.problem, self.in_place = f"cutlass_{ours.name}", ours.problem, ours.in_place
        self.elements = (types.workspace, types.accumulator, types.output)
        self.cutlass_types = [_CUTLASS_TYPES.get(element.name, element.cuda) for element in self.elements]
        self.bit_exact = types.accumulator.category == "real"
        self.vector = 16 // types.workspace.size
        self.configurations = (f"{_TILE_ROWS}x{_TILE_THREADS_ACROSS * self.vector}",)
        fields = [
            *(Field.value(name, "s32") for name in ("m", "n", "partitions")),
            *(Field.value(f"{name}_stride", "s64") for name in ("workspace", "out", "source")),
            Field.value("partition_bytes", "s64"),
            Field.pointer("workspace", types.workspace),
            Field.pointer("out", types.output, writable=True),
            Field.pointer("source", types.output),
            *(Field.value(name, types.accumulator) for name in ("alpha", "beta")),
        ]
        self._entry = Entry("kernel", "reduce", Parameters("Arguments", fields), _TILE_ROWS * _TILE_THREADS_ACROSS)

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
            "partition_bytes": problem.partition_stride * self.elements[0].size,
        }
        grid = (-(-m // _TILE_ROWS), -(-n // (_TILE_THREADS_ACROSS * self.vector)))
        return Plan([Launch(self._entry, grid, arguments, block=(_TILE_THREADS_ACROSS, _TILE_ROWS))] if m * n else [])


def with_torch(types: Types) -> Callable[..., None]:
    import torch

    accumulator = getattr(torch, types.accumulator.dtype.name)

    def reduce(workspace: Any, out: Any, source: Any = None, alpha: Any = 1, beta: Any = 0) -> None:
        if alpha == 1 and beta == 0 and types.output is types.workspace and not torch.compiler.is_compiling():
            torch.sum(workspace, 0, dtype=out.dtype, out=out)
            return
        out.copy_(_scale_and_add(workspace.sum(0, dtype=accumulator), source, alpha, beta, lambda x: x.to(accumulator)))

    return reduce


def with_cupy(types: Types) -> Callable[..., None]:
    accumulator = types.accumulator.dtype

    def reduce(workspace: Any, out: Any, source: Any = None, alpha: Any = 1, beta: Any = 0) -> None:
        if alpha == 1 and beta == 0:
            workspace.sum(0, dtype=accumulator, out=out)
            return
        out[...] = _scale_and_add(
            workspace.sum(0, dtype=accumulator), source, alpha, beta, lambda x: x.astype(accumulator)
        )

    return reduce


def _scale_and_add(total: Any, source: Any, alpha: Any, beta: Any, widen: Callable[[Any], Any]) -> Any:
    total = total if alpha == 1 else alpha * total
    return total if beta == 0 else total + beta * widen(source)
