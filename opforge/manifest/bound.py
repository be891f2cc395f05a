"""A launch that is checked, compiled and given its outputs once."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from opforge.errors import ArgumentError, ArgumentTypeError
from opforge.manifest.call import Argument, Call
from opforge.manifest.dispatch import Args, Dispatcher, Keywords, borrowed, must_borrow
from opforge.manifest.form import Form
from opforge.manifest.printing import printed_plan
from opforge.manifest.trace import Trace, trace
from opforge.manifest.tracers import dynamo_is_tracing, is_for_jax
from opforge.runtime.arrays import describe, describe_all, stream_getter, stream_handle
from opforge.runtime.releasing import release_after, waiting_room


def bind(dispatcher: Dispatcher, args: Args, keywords: Keywords, stream: Any) -> Callable[[], Any]:
    if not must_borrow(args, keywords):
        bound = _Bound(trace(Call.of(dispatcher.definition, args, keywords)), stream)
        return partial(bound.launch, bound.values)
    if is_for_jax(args, keywords) and not all(keywords.get(name) is not None for name in dispatcher.definition.outputs):
        raise ArgumentTypeError("bind would write one output again and again, which JAX does not allow; use jax.jit")
    handle = None if stream is None else stream_handle(stream)
    with borrowed(dispatcher.definition, args, keywords, handle) as (_, raw_args, raw_keywords):
        traced = trace(Call.of(dispatcher.definition, raw_args, raw_keywords))
        if any(operand.name != "scratch" for operand in traced.missing):
            raise ArgumentTypeError(
                "bind would write one output again and again, which these arrays do not allow; call instead"
            )
        printed_plan(traced, ())
    # Their memory is ours for one call at a time.
    return lambda: dispatcher.call(args, keywords, stream)


class _Bound:
    def __init__(self, traced: Trace, stream: Any) -> None:
        self._stream_owner = stream
        self._stream = None if stream is None else stream_handle(stream)
        traced = self._with_outputs(traced)
        self._arguments = traced.call.arguments
        self.values = tuple(argument.value for argument in self._arguments)
        self._form = Form(traced.call, is_bound=True)
        key, _ = self._form.read(self.values, {})
        self._form.add(key, printed_plan(traced, self._form.variables))

        self._ordinal = traced.call.arrays[traced.call.lead.name].ordinal
        self._current_stream = stream_getter(traced.call.arrays)
        self._gpu: Any = traced.device
        self._other_streams: dict[int, Any] = {}
        if self._stream is None and self._ordinal is not None and self._allocated:
            self._watch_streams()

    def launch(self, values: Args) -> Any:
        """The arrays are an argument, since torch.compile steps over a frame that has none, into those below."""
        if dynamo_is_tracing():
            from opforge.torch import untraced

            return untraced(self.launch, values)
        if self._ready is None:
            return self._run(self._stream)
        stream = self._current_stream(self._ordinal)
        if stream == self._own_stream or self._gpu.is_capturing(stream):
            return self._run(stream)
        if stream not in self._other_streams:
            self._ready.hold_back(stream)
            self._other_streams[stream] = self._gpu.record(stream)
        result = self._run(stream)
        self._other_streams[stream].move(stream)
        return result

    def _run(self, stream: int | None) -> Any:
        result = self._form.run(self.values, {}, stream)
        if result is None:
            raise self._what_has_changed()
        return result

    def _with_outputs(self, traced: Trace) -> Trace:
        """The trace of a call that takes the arrays alone, by position, and all its outputs among them."""
        call = traced.call
        library = call.arrays[call.lead.name].library
        arguments = [argument for argument in call.arguments if argument.array]
        outputs = [operand for operand in traced.missing if operand.name != "scratch"]
        for name, tensor, _ in outputs:
            if tensor.is_dense:
                value = library.allocator(name, tensor.element)(call.lead.value, tensor.shape, self._stream)
            else:
                allocate = library.strided_allocator(name, tensor.element)
                value = allocate(call.lead.value, tensor.shape, tensor.strides, self._stream)
            arguments.append(Argument(name, value, describe(name, value)))
        self._allocated = bool(outputs)
        self._ready: Any = None
        whole = Call(call.definition, tuple(arguments), len(arguments))
        return replace(traced, call=whole, given=traced.given + outputs, missing=traced.missing[len(outputs) :])

    def _watch_streams(self) -> None:
        """An allocator orders the reuse of the outputs' memory on the stream that was current here, and on no other.

        So another stream waits for the memory's last owner, and the memory waits for that stream before it is let go.
        """
        self._own_stream = self._current_stream(self._ordinal)
        if not self._gpu.is_capturing(self._own_stream):
            self._ready = self._gpu.record(self._own_stream)
            waiting_room()
            weakref.finalize(self, _release, self._other_streams, self.values).atexit = False

    def _what_has_changed(self) -> ArgumentError:
        arrays = describe_all({argument.name: argument.value for argument in self._arguments})
        for name, _, bound, _ in self._arguments:
            now = arrays.get(name)
            if now and bound and now.address != bound.address:
                return ArgumentError(f"{name} has other memory than when it was bound; bind again")
            if now != bound:
                return ArgumentError(
                    f"{name} has another type, shape, strides or mode than when it was bound; bind again"
                )
        return ArgumentError("an array has other strides than when it was bound; bind again")


def _release(events: dict[int, Any], values: Args) -> None:
    if events:
        release_after(events.values(), values)
