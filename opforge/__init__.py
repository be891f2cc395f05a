"""Generated CUDA operations for the memory-bound steps around a GEMM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = [
    "Manifest",
    "OpforgeError",
    "device_header",
    "find",
    "get",
    "reduce",
    "register_activation",
    "split_k_reduce",
]

if TYPE_CHECKING:
    from opforge.errors import OpforgeError
    from opforge.functions import Manifest, device_header, find, get, reduce, register_activation, split_k_reduce


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `opforge --help` does not wait for NumPy.
    if name not in __all__:
        raise AttributeError(f"module 'opforge' has no attribute {name!r}")
    module = import_module("opforge.errors" if name == "OpforgeError" else "opforge.functions")
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
