"""Launches on a workspace, by opforge's kernels or a peer's."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from typing import Any

from opforge.errors import UnsupportedError
from opforge.generator import Definition, Tensor
from opforge.generator.elements import BYTES, HELD_AS_BYTES
from opforge.manifest.operation import operation_of
from opforge.profiler.providers import MODULES
from opforge.profiler.workspace import Slots, Workspace
from opforge.runtime.libraries.wrapping import wrapped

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


def library_runner(workspace: Workspace, provider: str, function: Callable[..., None]) -> Runner:
    device = workspace.device
    if provider == "cupy" and device.is_host:
        raise UnsupportedError("CuPy needs a GPU")
    library = import_module(MODULES.get(provider, "numpy" if device.is_host else "torch"))
    if provider == "torch_compile":
        library.compiler.reset()  # Else the ninth shape would pass the limit on recompiling.
        function = library.compile(function, fullgraph=True, dynamic=False, options={"coordinate_descent_tuning": True})
    scalars = {name: value for name, value in workspace.call.items() if not isinstance(value, Tensor)}
    calls = [
        scalars | {name: _array(library.__name__, slots, copy) for name, slots in workspace.slots.items()}
        for copy in range(workspace.copies)
    ]

    def run(copies: Iterable[int], stream: int) -> None:
        with libraries_on(device.ordinal, stream):
            for copy in copies:
                function(**calls[copy])

    return run


def _array(library: str, slots: Slots, copy: int) -> Any:
    tensor = slots.tensor
    if library == "torch" and tensor.element in HELD_AS_BYTES:
        tensor = replace(tensor, element=BYTES)
    return wrapped(library, tensor, slots.address(copy), slots.device.ordinal)


@contextmanager
def libraries_on(ordinal: int | None, stream: int) -> Iterator[None]:
    """Makes this GPU and stream the current ones of torch and of CuPy, whichever the program has in use."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    with ExitStack() as stack:
        if ordinal is not None and torch and torch.cuda.is_initialized():
            own = torch.cuda.ExternalStream(stream, ordinal) if stream else torch.cuda.default_stream(ordinal)
            stack.enter_context(torch.cuda.device(ordinal))
            stack.enter_context(torch.cuda.stream(own))
        if ordinal is not None and cupy:
            from opforge.runtime.libraries.for_cupy import cupy_stream

            stack.enter_context(cupy.cuda.Device(ordinal))
            stack.enter_context(cupy_stream(stream))
        yield
