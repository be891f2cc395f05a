import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, ClassVar

import torch
from torch.autograd import forward_ad

from opforge.errors import ArgumentError, ArgumentTypeError
from opforge.generator.elements import E2M1, ElementType
from opforge.runtime.libraries import torch_private as private
from opforge.runtime.libraries.base import Allocator, Array, Library, Refusal, Sizes, no_memory, no_room

NEEDS_GRADIENT = "{name} requires a gradient, and opforge records none; pass {name}.detach(), or call under no_grad()"
_TRACED = "{name} is being traced or transformed; of torch's tracers, use torch.compile or torch.export"
_LAZY = "{name} is a lazily conjugated or negated view; pass {name}.resolve_conj().resolve_neg()"

_REFUSALS = (
    # These tracers record torch's own ops as they run, and so would miss the launch.
    Refusal("torch.jit.is_tracing()", ArgumentTypeError, _TRACED, is_seen_by_likeness=True),
    Refusal("may_have_function_mode() and fx_is_tracing()", ArgumentTypeError, _TRACED),
    Refusal("torch.func.debug_unwrap({x}) is not {x}", ArgumentTypeError, _TRACED, is_fixed=True),
    Refusal(
        "type({x}).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or {x}.is_nested",
        ArgumentTypeError,
        "{name} is a {x.__class__.__name__} with no plain memory; pass an ordinary tensor",
        is_fixed=True,
    ),
    Refusal(
        "not ({x}.is_cuda or {x}.is_cpu) or {x}.layout != torch.strided",
        ArgumentError,
        "{name} is a {x.layout} tensor on {x.device}; pass a strided cuda or cpu tensor",
        is_fixed=True,
    ),
    Refusal(
        private.MAY_HAVE_TANGENTS + " and forward_ad.unpack_dual({x}).tangent is not None",
        ArgumentError,
        NEEDS_GRADIENT,
    ),
    Refusal("{x}.is_neg()", ArgumentError, _LAZY, is_seen_by_likeness=True),
    Refusal("{x}.is_conj()", ArgumentError, _LAZY, is_seen_by_likeness=True),
    # A view of a null storage has its offset for an address. Real addresses are nearly always above 1 TiB.
    no_memory("{address} < 1 << 40 and {address} == {x}.storage_offset() * {x}.itemsize and {x}.numel()"),
)
_GRADIENT = Refusal("{x}.requires_grad and torch.is_grad_enabled()", ArgumentError, NEEDS_GRADIENT)


@cache
def torch_dtype(element: ElementType) -> Any:
    return torch.float4_e2m1fn_x2 if element is E2M1 else getattr(torch, element.dtype.name)


def on_stream(stream: int | None, like: Any) -> Any:
    if stream is None or not like.is_cuda:
        return nullcontext()
    return torch.cuda.stream(
        torch.cuda.ExternalStream(stream, like.device) if stream else torch.cuda.default_stream(like.device)
    )


def _fx_is_tracing() -> bool:
    # Importing it takes a second, and nothing can be tracing before that.
    tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return tracer is not None and tracer.get_proxy_mode() is not None


class Adapter(Library):
    address = "{x}.data_ptr()"
    strides = "{x}.stride()"
    strides_in_bytes = False
    scope: ClassVar[Mapping[str, Any]] = {
        "torch": torch,
        "forward_ad": forward_ad,
        "fx_is_tracing": _fx_is_tracing,
        "may_have_function_mode": private.may_have_function_mode,
    }
    # Autograd goes by this counter to notice that a tensor which it saved has been overwritten.
    mark_written = staticmethod(private.increment_version)

    def traits(self, array: Any) -> Sequence[str]:
        return "{x}.dtype", "{x}.device"

    def refusals(self, array: Any) -> Sequence[Refusal]:
        return *_REFUSALS, _GRADIENT._replace(is_seen_by_likeness=not array.requires_grad)

    def likeness(self, arrays: Sequence[Any], shapes: Sizes, strides: Sizes) -> Callable[..., bool] | None:
        return private.tensor_guard(arrays, shapes, strides)

    def describe(self, name: str, array: Any) -> Array:
        return self._array(name, array, array.dtype, array.device.index if array.is_cuda else None)

    def allocator(self, name: str, element: ElementType) -> Allocator:
        dtype = torch_dtype(element)

        def empty(like: Any, shape: tuple[int, ...], stream: int | None) -> Any:
            # By keyword, the size is parsed a microsecond sooner.
            try:
                if stream is None:
                    return like.new_empty(size=shape, dtype=dtype)
                # torch's allocator reuses a block in the order of the stream that it was allocated on.
                with on_stream(stream, like):
                    return like.new_empty(size=shape, dtype=dtype)
            except RuntimeError as error:
                if like.is_cuda and not isinstance(error, torch.OutOfMemoryError):
                    raise
                raise no_room(like.device, element, shape) from None

        return empty

    def as_strided(self, flat: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return flat.as_strided(shape, [stride or 1 for stride in strides])

    def stream_getter(self) -> Callable[[Any], int]:
        return private.current_stream
