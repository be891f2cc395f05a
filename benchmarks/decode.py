"""A Llama decode step, from examples/decode_step.py, against torch.compile under a CUDA graph."""

import argparse
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

# Compiling is shared out among processes here, so Inductor needs no workers of its own. And left to itself, it moves
# Triton's cache once it has run, where the processes that only ran Triton would not have filled it.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))
sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import decode_step
import llama
import torch
from decode_step import COMPILE_SETTINGS, CUBLAS, Gemm, Gemms, describe, opforge_step
from decode_timing import Replay, print_profile
from timing import DEVICE, ON_GPU

from benchmarks import harness
from benchmarks.harness import table, target
from opforge.manifest.loader import core_count


class Case(NamedTuple):
    model: str
    batch: int
    speedup: float  # the target, over torch.compile

    def __str__(self) -> str:
        return f"{self.model}-{self.batch}"

    def settings(self, asked: Sequence[str] | None) -> Sequence[str]:
        """Coordinate descent starts from the default's kernels. Only at batch 1, where it drops cuBLAS, can it lose."""
        if asked:
            return asked
        return ("descent+pdl", "descent", "pdl", "default") if self.batch == 1 else ("descent+pdl", "descent")


CASES = (
    Case("8b", 1, 1.10),
    Case("8b", 16, 1.05),
    Case("8b", 64, 1.00),
    Case("8b", 256, 1.00),
    Case("1b", 1, 1.25),
    Case("1b", 16, 1.15),
)
OURS = "opforge"
OURS_ON_CUBLAS = "opforge, cuBLAS alone"
EAGER = "eager torch"
STREAMED_BYTES = 512 << 20


@contextmanager
def attempt(what: str) -> Iterator[None]:
    """A failure is a missed target, and the rest goes on."""
    try:
        yield
    except Exception as error:
        traceback.print_exc(limit=-4)
        target(f"{what} runs", repr(error)[:200], False)


def fill_caches(case: Case, setting: str | None) -> None:
    """Runs one setting of torch.compile, or with None every GEMM and epilogue that the tuner may pick."""
    model = llama.Model(llama.SHAPES[case.model]._replace(layers=2), case.batch, DEVICE)
    if setting:
        decode_step.compiled_step(model, setting)()
    else:
        opforge_step(model, Gemms())
        for name, choices in decode_step.triton_choices(model).items():
            for gemm in choices:
                opforge_step(model, Gemms(**{name: gemm}))
    del model
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def prepare(cases: Sequence[Case], settings: Sequence[str] | None, processes: int) -> None:
    """Inductor's tuning is dropped, to be done again with the GPU to itself."""
    jobs = [(case, None) for case in cases]
    jobs += [(case, setting) for case in cases for setting in case.settings(settings)]
    jobs.sort(key=lambda job: job[1] in ("default", "pdl"))  # The quick ones go last.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), harness.forget_tuning) as pool:
        futures = [pool.submit(fill_caches, *job) for job in jobs]
        for (case, setting), future in zip(jobs, futures, strict=True):
            with attempt(f"{case}: compiling {setting or OURS}"):
                future.result()


def print_trials(gemms: Gemms, trials: Mapping[str, Mapping[Gemm, float]], every: bool) -> None:
    for name, chosen in gemms._asdict().items():
        times = trials[name]
        against = f"; cuBLAS adds {times[CUBLAS] - times[chosen]:.1f} us to the step" if times else ""
        print(f"  {name}: {describe(chosen)}{against}")
        if every:
            for gemm, microseconds in times.items():
                print(f"    {microseconds - times[chosen]:+7.1f}  {describe(gemm)}")


def measure(case: Case, options: argparse.Namespace, profiled: dict[str, Replay]) -> list[Any]:
    """The case's line of the table."""
    model = llama.Model(llama.SHAPES[case.model], case.batch, DEVICE)
    gemms, trials = decode_step.tune(model)
    print_trials(gemms, trials, options.trials)
    replays = {
        OURS: Replay(partial(opforge_step, model, gemms)),
        OURS_ON_CUBLAS: Replay(partial(opforge_step, model, Gemms())),
        EAGER: Replay(partial(decode_step.eager_step, model)),
    }
    settings = case.settings(options.compile)
    for setting in settings:
        with attempt(f"{case}: torch.compile, {setting},"):
            replays[setting] = Replay(decode_step.compiled_step(model, setting))

    results = decode_step.compare(model, replays)
    for name, result in results.items():
        label = f"torch.compile, {name}" if name in settings else name
        print(f"  {result.microseconds:7.1f} us, error {result.error:.4f}: {label}")
    wrong = [name for name, result in results.items() if not result.is_right]
    target(f"{case}: the logits are the plain model's", f"wrong from {wrong or 'none'}", not wrong)

    times = {name: result.microseconds for name, result in results.items()}
    best = min((name for name in results if name in settings and name not in wrong), key=times.__getitem__)
    speedup = times[best] / times[OURS]
    target(f"{case}: {case.speedup:.2f}x torch.compile", f"{speedup:.3f}x", speedup >= case.speedup)
    if options.profile:
        profiled |= {f"{case}, {name}": replays[name] for name in (OURS, best)}

    per_byte = harness.floor_microseconds(STREAMED_BYTES, 4096) / STREAMED_BYTES
    floors = [per_byte * model.weight_bytes, per_byte * (model.weight_bytes + model.cache_bytes)]
    return [
        case.model,
        case.batch,
        times[EAGER],
        times[best],
        best,
        times[OURS_ON_CUBLAS],
        times[OURS],
        speedup,
        *floors,
    ]


def parse_options() -> argparse.Namespace:
    names = [str(case) for case in CASES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(names), help="the cases to run; all are %(default)s")
    parser.add_argument(
        "--compile",
        nargs="+",
        choices=COMPILE_SETTINGS,
        help="the settings of torch.compile to take the best of; by default not max-autotune, which takes minutes",
    )
    stages = parser.add_mutually_exclusive_group()
    stages.add_argument("--prepare", action="store_true", help="only fill the compilers' caches, and time nothing")
    stages.add_argument("--prepared", action="store_true", help="the caches are full: go straight to timing")
    parser.add_argument("--processes", type=int, default=core_count(), help="how many compile at once")
    parser.add_argument("--trials", action="store_true", help="print the step's time with every GEMM that was tried")
    parser.add_argument("--profile", action="store_true", help="print the kernels of one layer")
    options = parser.parse_args()
    if unknown := set(options.only.split(",")) - set(names):
        parser.error(f"there is no case {unknown.pop()!r}")
    if not ON_GPU:
        parser.error("this needs a GPU with bf16")
    return options


def main() -> None:
    options = parse_options()
    cases = [case for case in CASES if str(case) in options.only.split(",")]
    start = time.perf_counter()
    if not options.prepared:
        prepare(cases, options.compile, options.processes)
        print(f"The caches are full after {time.perf_counter() - start:.0f} s.", flush=True)
    if options.prepare:
        harness.finish()

    lines = []
    profiled: dict[str, Replay] = {}
    for case in cases:
        print(f"\n{case}, from {time.perf_counter() - start:.0f} s", flush=True)
        with attempt(str(case)):
            lines.append(measure(case, options, profiled))
    steps = [EAGER, "torch.compile", "its best setting", OURS_ON_CUBLAS, OURS]
    table(["model", "batch", *steps, "speed-up", "streaming the weights", "and the KV cache"], lines)

    # Last, since the profiler slows what is launched after it.
    for name, replay in profiled.items():
        print(name)
        with attempt(f"the profile of {name}"):
            print_profile(replay)
    harness.finish()


if __name__ == "__main__":
    main()
