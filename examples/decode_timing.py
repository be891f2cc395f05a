"""Timing whole steps for decode_step.py. A step reads many times L2's size, so every replay finds it cold."""

import time
from collections.abc import Callable, Mapping
from functools import cache
from statistics import median
from typing import TypeVar

import torch
from timing import ON_GPU
from torch import Tensor

Key = TypeVar("Key")


@cache
def capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


class Replay:
    """A step as a CUDA graph. With no GPU, it is simply called again."""

    def __init__(self, step: Callable[[], Tensor], pool: tuple[int, int] | None = None) -> None:
        self.step = step
        if not ON_GPU:
            self.logits = step()
            return
        self.graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # Not torch.cuda.graph, which empties the allocator's cache for each of the tuner's graphs.
        with torch.cuda.stream(capture_stream()):
            step()  # Compiles what is new.
            torch.cuda.synchronize()
            self.graph.capture_begin(pool)
            try:
                self.logits = step()
            finally:
                self.graph.capture_end()

    def microseconds(self, repeats: int) -> float:
        if not ON_GPU:
            start = time.perf_counter()
            self.logits = self.step()
            return (time.perf_counter() - start) * 1e6
        self.logits.fill_(torch.nan)  # So that a check of the logits is a check of these replays.
        events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        for event in events:
            self.graph.replay()
            event.record()
        torch.cuda.synchronize()
        return 1e3 * median(map(torch.cuda.Event.elapsed_time, events, events[1:]))

    def kernels(self) -> list[tuple[str, float, float]]:
        """Each kernel of one replay, in order, with its start and end in microseconds."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.graph.replay()
            torch.cuda.synchronize()
        events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        kernels = [(event.name, event.time_range.start, event.time_range.end) for event in events]
        return sorted(kernels, key=lambda kernel: kernel[2])


def in_turns(replays: Mapping[Key, Replay], rounds: int, repeats: int) -> dict[Key, float]:
    """Median microseconds. The steps take turns, so that a drifting clock favours none."""
    samples = [{key: replay.microseconds(repeats) for key, replay in replays.items()} for _ in range(rounds)]
    return {key: median(sample[key] for sample in samples) for key in replays}


def print_profile(replay: Replay) -> None:
    """One layer from the middle of a step. Under pdl kernels overlap, so each is charged from the last one's end."""
    kernels = replay.kernels()
    attentions = [place for place, (name, _, _) in enumerate(kernels) if "attention_kernel" in name]
    middle = len(attentions) // 2
    print("    adds  starts  kernel (microseconds, after the end of the one before)")
    for place in range(attentions[middle - 1], attentions[middle]):
        name, start, end = kernels[place]
        previous_end = kernels[place - 1][2]
        print(f"  {end - previous_end:6.1f} {start - previous_end:7.1f}  {name[:60]}")
