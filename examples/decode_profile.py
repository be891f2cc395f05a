"""Where a step of decode_step.py spends its time, kernel by kernel."""

from collections.abc import Callable

import torch


def kernels_of(step: Callable[[], object]) -> list[tuple[str, float, float]]:
    """Each kernel of one replay of its graph, in order, with its start and end in microseconds."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels = [(event.name, event.time_range.start, event.time_range.end) for event in events]
    return sorted(kernels, key=lambda kernel: kernel[2])


def print_profile(step: Callable[[], object]) -> None:
    """One layer from the middle of a step. Under pdl kernels overlap, so each is charged from the last one's end."""
    kernels = kernels_of(step)
    attentions = [place for place, (name, _, _) in enumerate(kernels) if "attention_kernel" in name]
    middle = len(attentions) // 2
    print("    adds  starts  kernel (microseconds, after the end of the one before)")
    for place in range(attentions[middle - 1], attentions[middle]):
        name, start, end = kernels[place]
        previous_end = kernels[place - 1][2]
        print(f"  {end - previous_end:6.1f} {start - previous_end:7.1f}  {name[:60]}")
