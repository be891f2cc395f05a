"""A Llama decode step, from examples/decode_step.py, against torch.compile under a CUDA graph."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import decode_step
import llama
import torch
from decode_step import Gemms, Step, describe, opforge_step
from machine import DEVICE

from benchmarks import harness, inductor
from benchmarks.ahead import Job, compiles_ahead
from benchmarks.command.cli import main
from benchmarks.record import attempt, check, table, target


class Case(NamedTuple):
    model: str
    batch: int
    speedup: float  # the target, over torch.compile

    def __str__(self) -> str:
        return f"{self.model}-{self.batch}"

    def settings(self) -> Sequence[str]:
        """Coordinate descent starts from the default's kernels. Only at batch 1, where it drops cuBLAS, can it lose."""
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
OURS_ON_CUBLAS = "opforge on cuBLAS"
EAGER = "eager torch"
STREAMED_BYTES = 512 << 20


def fill_caches(case: Case, setting: str | None) -> None:
    """Runs one setting of torch.compile, or with None every GEMM and epilogue that the tuner may pick."""
    model = llama.Model(llama.SHAPES[case.model]._replace(layers=2), case.batch, DEVICE)
    if setting:
        with inductor.fresh_tuning():
            decode_step.compiled_step(model, setting)()
    else:
        opforge_step(model, Gemms())
        for name, choices in decode_step.triton_choices(model).items():
            for gemm in choices:
                opforge_step(model, Gemms(**{name: gemm}))
    torch.cuda.synchronize()


def _jobs() -> list[Job]:
    jobs = [(case, setting) for case in CASES for setting in (None, *case.settings())]
    jobs.sort(key=lambda job: job[1] in ("default", "pdl"))  # The quick ones go last.
    return [partial(fill_caches, *job) for job in jobs]


def checked_times(case: Case, model: llama.Model, steps: dict[str, Step]) -> dict[str, float]:
    results = decode_step.compare(model, steps)
    for name, result in results.items():
        print(f"  {result.microseconds:7.1f} us, error {result.error:.4f}: {name}")
    wrong = [name for name, result in results.items() if not result.is_right]
    check(f"{case}: the logits are the plain model's", f"wrong from {wrong or 'none'}", not wrong)
    return {name: result.microseconds for name, result in results.items()}


def retuned(case: Case, model: llama.Model, setting: str) -> float:
    with inductor.fresh_tuning():
        step = decode_step.compiled_step(model, setting)
        step()  # Compiles.
        return checked_times(case, model, {setting: step})[setting]


def measure(case: Case) -> list[Any]:
    """The case's line of the table."""
    model = llama.Model(llama.SHAPES[case.model], case.batch, DEVICE)
    gemms, _ = decode_step.tune(model)
    for name, gemm in gemms._asdict().items():
        print(f"  {name}: {describe(gemm)}")
    steps: dict[str, Step] = {
        OURS: partial(opforge_step, model, gemms),
        OURS_ON_CUBLAS: partial(opforge_step, model, Gemms()),
        EAGER: partial(decode_step.eager_step, model),
    }
    with inductor.fresh_tuning():
        for setting in case.settings():
            steps[setting] = decode_step.compiled_step(model, setting)
            steps[setting]()  # Compiles.
        times = checked_times(case, model, steps)

    best = min(case.settings(), key=times.__getitem__)
    theirs = times[best]
    if case.batch == 1:  # Only here are the GEMMs Inductor's own, and so at its tuner's mercy.
        theirs = min(theirs, *(retuned(case, model, best) for _ in range(inductor.MOST_TUNINGS - 1)))
    speedup = theirs / times[OURS]
    target(f"{case}: {case.speedup:.2f}x torch.compile", f"{speedup:.3f}x", speedup >= case.speedup)

    streaming = harness.floor_microseconds(STREAMED_BYTES, 4096) / STREAMED_BYTES * model.weight_bytes
    figures = [f"{time:.0f}" for time in (times[EAGER], theirs, times[OURS_ON_CUBLAS], times[OURS])]
    return [case.model.upper(), case.batch, *figures, speedup, case.speedup, f"{streaming:.0f}"]


@compiles_ahead(_jobs)
def speed() -> None:
    lines = []
    for case in CASES:
        print(f"\n{case}", flush=True)
        with attempt(str(case)):
            lines.append(measure(case))
    times = [EAGER, "torch.compile", OURS_ON_CUBLAS, OURS]
    table(["model", "batch", *times, "speed-up", "target", "streaming the weights"], lines)


if __name__ == "__main__":
    main("decode")
