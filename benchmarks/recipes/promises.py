"""What every new format promises besides speed: the reference's bits, no waiting, and next to no scratch."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch

import opforge
from benchmarks import harness
from benchmarks.recipes.experts import EXPERTS, RAGGED, arguments
from benchmarks.record import attempt, check, table, target
from opforge.manifest.loader import core_count
from opforge.manifest.operation import definition_of
from opforge.profiler.verify import mismatches

FORMATS = (
    *((f"{form}_bf16_{fp8}", {}) for form in ("current", "rowwise") for fp8 in ("e4m3", "e5m2")),
    *((f"mx_bf16_{to}", {"scale_rounding": way}) for to in ("e4m3", "e5m2", "e2m1") for way in ("up", "floor")),
    ("nvfp4_bf16_e2m1", {}),
    ("nvfp4_bf16_e2m1", {"scale": 0.37}),
)
MOST_SCRATCH = 0.01
BUSY_CYCLES = 100_000_000
"""About 50 ms, which is far longer than any call takes to launch."""


def differing_elements(form: str, keywords: dict[str, Any]) -> int:
    """Blocks of `out` hold neighbouring patterns, and those of `out_t` a wide range.

    An infinity makes a whole tensor's scale 1, so the finite patterns are tried alone as well.
    """
    operation = opforge.get(f"quantize_transpose_{form}")
    patterns = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)
    finite = np.where(patterns & 0x7F80 == 0x7F80, 0, patterns)
    count = 0
    for x in (patterns.view(ml_dtypes.bfloat16), finite.view(ml_dtypes.bfloat16)):
        expected = definition_of(operation).reference(x=x, **keywords)
        for name, got in operation(x, **keywords)._asdict().items():
            if got is not None:
                count += int(mismatches(got, np.asarray(expected[name], got.dtype)).sum())
    return count


def bits() -> None:
    with ThreadPoolExecutor(core_count()) as pool:
        counts = [pool.submit(differing_elements, *each) for each in FORMATS]
    for (form, keywords), count in zip(FORMATS, counts, strict=True):
        label = " ".join([form, *(f"{name}={value}" for name, value in keywords.items())])
        with attempt(label):
            claim = f"{label}: all 65,536 patterns give the reference's bits"
            check(claim, f"{count.result()} elements differ", not count.result())


def calls(x: torch.Tensor, offsets: torch.Tensor) -> dict[str, Callable[[], Any]]:
    stacked = x.view(EXPERTS, -1, x.shape[1])
    cast, quantise = opforge.cast_transpose, opforge.quantize_blockwise
    return {
        "transposed input": partial(cast, x.t()),
        "current": partial(cast, x, scale="current"),
        "current, swiglu": partial(cast, x, scale="current", activation="swiglu"),
        "current, dbias": partial(cast, x, scale="current", dbias=True),
        "current, stacked": partial(cast, stacked, scale="current", grouped=True),
        "current, offsets": partial(cast, x, scale="current", offsets=offsets),
        "given scale, offsets": partial(cast, x, scale=2.0, offsets=offsets),
        "given scale, offsets, dbias": partial(cast, x, scale=2.0, offsets=offsets, dbias=True),
        "row": partial(quantise, x, block="row"),
        "row, stacked": partial(quantise, stacked, block="row", grouped=True),
        "row, offsets": partial(quantise, x, block="row", offsets=offsets),
        "1 x 128, stacked": partial(quantise, stacked, grouped=True, scale_layout="torch"),
        "MXFP8": partial(quantise, x, block=(1, 32), scale_layout="torch"),
        "MXFP4": partial(quantise, x, "e2m1", block=(1, 32)),
        "NVFP4, found scale": partial(quantise, x, block=(1, 16)),
        "NVFP4, given scale": partial(quantise, x, block=(1, 16), scale=2.0),
        "epilogue, MXFP8": partial(opforge.epilogue, x, out_dtype="e4m3", block=(1, 32)),
        "epilogue, NVFP4": partial(opforge.epilogue, x, out_dtype="e2m1", block=(1, 16), scale=2.0),
    }


def waits_for_the_gpu(call: Callable[[], Any]) -> bool:
    """Whether work that was queued before the call has ended by the time that it returns."""
    torch.cuda._sleep(BUSY_CYCLES)
    ended = torch.cuda.Event()
    ended.record()
    call()
    waited = ended.query()
    torch.cuda.synchronize()
    return waited


def memory() -> None:
    x, keywords = arguments(16384, 1024, RAGGED)
    tried = calls(x, keywords["offsets"])
    with ThreadPoolExecutor(core_count()) as pool:
        for call in tried.values():
            pool.submit(call)  # Compiles. An error comes again below.
    scratch, waits = {}, {}
    for label, call in tried.items():
        with attempt(label):
            scratch[label] = harness.extra_device_bytes(call)
            waits[label] = waits_for_the_gpu(call)
    lines = [[label, f"{scratch[label]:,}", f"{scratch[label] / x.nbytes:.2%}", waits[label]] for label in waits]
    table([f"on {x.nbytes >> 20} MB", "scratch bytes", "of the input", "synchronises"], lines)

    waiting = [label for label, waited in waits.items() if waited]
    target("no call synchronises", f"{waiting or 'none'} of {len(waits)}", not waiting)
    most = max(taken for label, taken in scratch.items() if "dbias" not in label) / x.nbytes
    target(f"scratch is at most {MOST_SCRATCH:.0%} of the input, but for dbias", f"{most:.3%}", most <= MOST_SCRATCH)
