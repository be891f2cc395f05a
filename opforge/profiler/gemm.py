"""What the kinds, kernel names and arguments of CUTLASS's GEMMs stand for here: their split-K reductions."""

import re
from collections.abc import Iterable

from opforge.manifest.operation import Operation, definition_of

REDUCTION_KIND = "split_k"
_PLAIN_REDUCTION = "reduce_add_linear_combination_"

_KINDS = ("gemm", "spgemm", "sparsegemm", "blockscaledgemm", "blockwisegemm", "groupedgemm")
_BLAS_KINDS = ("rankk", "rank2k", "symm", "trmm")

# As in cutlass3x_sm90_tensorop_gemm_f16_f16_f32_void_bf16, whose types are A's, B's, the accumulator's, C's and D's.
_VERSION_3_NAME = re.compile(
    r"gemm(_grouped)?(_[a-z0-9]+){2}_(?P<accumulator>c?[fs]\d\d)_[a-z0-9]+_(?P<output>[a-z0-9]+)"
)
# As in cutlass_tensorop_f16_s16816gemm, where BLAS's letter gives the accumulator, and a type before it the output.
_VERSION_2_NAME = re.compile(
    r"(^|[_*])((?P<output>(b?f|tf|s|u)\d+|e\dm\d)_)?g?(?P<letter>[hsdczi])[\dx*]*(sp|tf32|bf16|f16)?gemm"
)
_BLAS_LETTERS = {"h": "f16", "s": "f32", "d": "f64", "c": "cf32", "z": "cf64", "i": "s32"}

_PREFIXES_OF_SHAPES = (
    *("cta_", "threadblock-shape::", "warps_", "warp-count::", "inst_", "instruction-shape::"),
    *("cluster_", "cluster-shape::", "cluster-shape-fallback::"),
)
_KERNEL_ARGUMENTS = (
    *(f"{prefix}{axis}" for prefix in _PREFIXES_OF_SHAPES for axis in "mnk"),
    *("cluster_m_fallback", "cluster_n_fallback", "cluster_k_fallback"),
    *("op_class", "opcode-class", "stages", "threadblock-stages", "raster_order", "swizzle_size"),
    *("min_cc", "minimum-compute-capability", "max_cc", "maximum-compute-capability"),
)
_INPUT_ARGUMENTS = (
    *("A", "B", "E", "scale_vec_size_m", "scale_vec_size_n", "scale_vec_size_k"),
    *("runtime_input_datatype_a", "runtime-input-datatype::a", "runtime_input_datatype_b", "runtime-input-datatype::b"),
    "enable_sm90_mixed_dtype_shuffle_test",
)
_VARIANT_ARGUMENTS = (
    *("gemm_kind", "rank_k_kind", "symm_kind", "trmm_kind"),
    *("blas_mode", "diag_type", "fill_mode", "side_mode"),
)
_GROUP_ARGUMENTS = ("num_groups", "problem-sizes", "problem-sizes-file")

IDLE_ARGUMENTS = {
    **dict.fromkeys(("k", "problem-size::k"), "a GEMM's reduction depends on m, n and split_k_slices, and not on k"),
    **dict.fromkeys(_KERNEL_ARGUMENTS, "it describes a GEMM's own kernel; --configs selects a reduction's"),
    **dict.fromkeys(_INPUT_ARGUMENTS, "a GEMM's inputs never reach its reduction"),
    **dict.fromkeys(_VARIANT_ARGUMENTS, "every variant of a GEMM has the same reduction"),
    **dict.fromkeys(_GROUP_ARGUMENTS, "a reduction has no groups; use --batch_count, or a test list"),
    "split_k_mode": "only the parallel mode has a reduction kernel, and that is what runs",
    "C": "the source has the output's type, which --D selects",
}
"""The arguments that change nothing in a reduction, each with the reason."""


def is_gemm_kind(kind: str) -> bool:
    return re.sub("[-_]", "", kind.lower()) in _KINDS + _BLAS_KINDS


def is_gemm_name(name: str) -> bool:
    return "gemm" in name.lower()


class Reductions:
    """Finds the reductions that finish a GEMM kernel's parallel split-K."""

    def __init__(self, operations: Iterable[Operation]) -> None:
        self._plain = {op.name: op for op in operations if op.kind == "split_k"}
        self._core = [operation for operation in self._plain.values() if definition_of(operation).core]

    def of(self, kernel: str) -> list[Operation]:
        """One, or none if there is none of its types. For a name or pattern that gives no types, the core ones."""
        types = _types(kernel.lower())
        if types is None:
            return self._core
        accumulator, output = types
        name = f"{_PLAIN_REDUCTION}{accumulator}_{accumulator}_{output}"
        return [self._plain[name]] if name in self._plain else []


def _types(kernel: str) -> tuple[str, str] | None:
    """The accumulator's and the output's."""
    if found := _VERSION_3_NAME.search(kernel):
        return found["accumulator"], found["output"]
    if found := _VERSION_2_NAME.search(kernel):
        accumulator = _BLAS_LETTERS[found["letter"]]
        return accumulator, found["output"] or accumulator
    return None


def has_types(operation: Operation, accumulators: list[str], outputs: list[str]) -> bool:
    """Whether this is a reduction with one of these accumulators and one of these outputs. An empty list allows any."""
    if operation.kind != REDUCTION_KIND:
        return False
    *_, accumulator, output = operation.name.split("_")
    if accumulators and accumulator not in accumulators:
        return False
    return not outputs or output in outputs
