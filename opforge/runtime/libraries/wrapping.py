"""Our own memory as another library's array, with no copy."""

from importlib import import_module
from types import SimpleNamespace
from typing import Any

from opforge.generator import Tensor
from opforge.generator.elements import BYTES
from opforge.runtime.device import view


def wrapped(library: str, tensor: Tensor, address: int, ordinal: int | None, owner: Any = None) -> Any:
    """`library` is "numpy", "cupy" or "torch". The array, and each view of it, keeps `owner` alive."""
    array = view(tensor, address, owner)
    if library == "numpy":
        return array
    # The array interfaces know no bf16 or FP8, so those go as integers.
    plain: Any = array if array.dtype.isbuiltin == 1 else array.view(f"i{array.itemsize}")
    if ordinal is not None:
        plain = SimpleNamespace(__cuda_array_interface__=plain.__array_interface__, owner=owner)
    if library == "cupy":
        cupy = import_module("cupy")
        with cupy.cuda.Device(ordinal):
            return cupy.asarray(plain).view((BYTES if tensor.element.is_tiny_float else tensor.element).dtype)

    import torch

    from opforge.runtime.libraries.for_torch import torch_dtype

    # Named, since torch would copy the memory to a default device that the program has set.
    device = torch.device("cpu") if ordinal is None else torch.device("cuda", ordinal)
    return torch.as_tensor(plain, device=device).view(torch_dtype(tensor.element)).detach()
