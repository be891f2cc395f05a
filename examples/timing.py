"""The examples' timer, and where they run."""

import time

import torch

ON_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)  # The examples are in bf16.
DEVICE = "cuda" if ON_GPU else "cpu"
NOTICE = torch.cuda.get_device_name() if ON_GPU else "No GPU with bf16: small sizes, whose times mean nothing"


def microseconds(function, *inputs):
    """The median time of a call, in replays of a CUDA graph that rotates through three times L2's worth of inputs."""
    function(*inputs)
    if not ON_GPU:
        start = time.perf_counter()
        function(*inputs)
        return (time.perf_counter() - start) * 1e6
    l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
    count = min(2048, -(-3 * l2_bytes // sum(tensor.nbytes for tensor in inputs)))
    copies = [[tensor.clone() for tensor in inputs] for _ in range(count)]
    copies *= -(-32 // count)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for copy in copies:
            function(*copy)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(16)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return sorted(map(torch.cuda.Event.elapsed_time, events, events[1:]))[7] * 1e3 / len(copies)
