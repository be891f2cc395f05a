"""Launches on a workspace, by opforge's kernels or a peer's."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from opforge.errors import MissingToolError, UnsupportedError
from opforge.generator import Definition, Tensor
from opforge.manifest.operation import operation_of
from opforge.profiler.workspace import Workspace
from opforge.runtime.device import view

_MODULES = {
    "opforge": "opforge",
    "cutlass": "cutlass_library",
    "torch": "torch",
    "torch_compile": "torch",
    "cupy": "cupy",
}
PROVIDERS = tuple(_MODULES)

Runner = Callable[[Iterable[int], int], None]
"""Launches once on each of these copies, on this stream."""


def kernel_runner(workspace: Workspace, definition: Definition, configuration: Any, pdl: bool | None) -> Runner:
    """Calls the operation as a user would, with the same checks, plans and caches."""
    if reason := definition.refusal(configuration, workspace.problem):
        raise UnsupportedError(reason)
    operation = operation_of(definition)
    options = {"config": str(configuration), "pdl": pdl}

    def run(copies: Iterable[int], stream: int) -> None:
        for copy in copies:
            operation(**workspace.arguments[copy], **options, stream=stream)

    return run


def require_provider(provider: str) -> None:
    if find_spec(_MODULES[provider]) is None:
        package = "opforge's [cutlass] extra" if provider == "cutlass" else _MODULES[provider]
        raise MissingToolError(f"the {provider} provider needs {package}, which is not installed")


def library_runner(workspace: Workspace, provider: str, function: Callable[..., None]) -> Runner:
    library, on_host = import_module(_MODULES[provider]), workspace.device.is_host
    if provider == "cupy" and on_host:
        raise UnsupportedError("CuPy needs a GPU")
    if provider == "torch_compile":
        library.compiler.reset()  # Else the ninth shape would pass the limit on recompiling.
        function = library.compile(function, fullgraph=True, dynamic=False, options={"coordinate_descent_tuning": True})

    def wrap(tensor: Tensor, address: int) -> Any:
        # The array interfaces know no bf16 or FP8, so those go as integers.
        dtype = tensor.element.dtype
        plain = view(tensor, address).view(dtype if dtype.isbuiltin == 1 else f"i{dtype.itemsize}")
        array = plain if on_host else SimpleNamespace(__cuda_array_interface__=plain.__array_interface__)
        if provider == "cupy":
            return library.asarray(array).view(dtype)
        return library.as_tensor(array).view(getattr(library, dtype.name)).detach()

    def on_stream(stream: int) -> AbstractContextManager[Any]:
        if provider == "cupy":
            from opforge.runtime.libraries.for_cupy import cupy_stream

            return cupy_stream(stream)
        return nullcontext() if on_host else library.cuda.stream(library.cuda.ExternalStream(stream))

    scalars = {name: value for name, value in workspace.call.items() if not isinstance(value, Tensor)}
    calls = [
        scalars | {name: wrap(slots.tensor, slots.address(copy)) for name, slots in workspace.slots.items()}
        for copy in range(workspace.copies)
    ]

    def run(copies: Iterable[int], stream: int) -> None:
        with on_stream(stream):
            for copy in copies:
                function(**calls[copy])

    return run
