"""Generated CUDA operations for the memory-bound steps around a GEMM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = [
    "Manifest",
    "OpforgeError",
    "Team",
    "benchmark",
    "cast_transpose",
    "device_header",
    "epilogue",
    "find",
    "get",
    "merge_attention",
    "profile",
    "quantize_blockwise",
    "reduce",
    "register_activation",
    "register_provider",
    "split_k_reduce",
]
_HOMES = {
    "Manifest": "manifest.registry",
    "OpforgeError": "errors",
    "Team": "teams",
    "benchmark": "profiler.callables",
    "profile": "cli.keywords",
    "register_provider": "profiler.providers",
}

if TYPE_CHECKING:
    from opforge.cli.keywords import profile
    from opforge.errors import OpforgeError
    from opforge.functions import (
        cast_transpose,
        device_header,
        epilogue,
        find,
        get,
        merge_attention,
        quantize_blockwise,
        reduce,
        register_activation,
        split_k_reduce,
    )
    from opforge.manifest.registry import Manifest
    from opforge.profiler.callables import benchmark
    from opforge.profiler.providers import register_provider
    from opforge.teams import Team


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `opforge --help` does not wait for NumPy.
    if name == "torch":
        return import_module("opforge.torch")
    if name not in __all__:
        raise AttributeError(f"module 'opforge' has no attribute {name!r}")
    module = import_module(f"opforge.{_HOMES.get(name, 'functions')}")
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
