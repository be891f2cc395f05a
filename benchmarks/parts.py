"""Every part of the benchmarks, in the order that they run. A part is a function that reports through record.py."""

from collections.abc import Callable, Sequence
from enum import Enum
from importlib import import_module
from typing import NamedTuple

SHORT_FORM_SECONDS = 480


class Form(Enum):
    SHORT = "short"
    LONG = "long"
    ON_REQUEST = "on request"


class Part(NamedTuple):
    name: str
    """Its module and function, within this package."""
    form: Form
    seconds: int
    """An estimate, for an H200 and 16 cores, once its jobs have compiled ahead."""
    is_on_page: bool = True
    """Whether docs/performance.md has a block for it."""


SHORT, LONG, ON_REQUEST = Form

PARTS = [
    # The parts that wait for Inductor's tuner come last, since their time is the least sure.
    Part("cast_transpose.speed", SHORT, 35),
    Part("axis_reduce.small", SHORT, 2),
    Part("axis_reduce.floor", SHORT, 14),
    Part("collective.speed", SHORT, 10),
    Part("collective.heap", SHORT, 10),
    Part("collective.fused", SHORT, 5),
    Part("collective.epilogue", SHORT, 14),
    Part("rows.libraries", SHORT, 8),
    Part("rows.chains", SHORT, 5),
    Part("attention.speed", SHORT, 3),
    Part("recipes.casts.speed", SHORT, 10),
    Part("recipes.experts.speed", SHORT, 15),
    Part("split_k.others", SHORT, 20),
    Part("split_k.shallow", SHORT, 7),
    Part("calls.repeated", SHORT, 6),
    Part("elsewhere.from_c", SHORT, 4),
    Part("elsewhere.from_jax", SHORT, 5),
    Part("epilogues.gemm", SHORT, 10),
    Part("split_k.suite", SHORT, 70),
    Part("axis_reduce.suite", SHORT, 35),
    Part("rows.torch_compile", SHORT, 50),
    Part("epilogues.combine", SHORT, 10),
    # Slow figures of the page.
    Part("decode.speed", LONG, 180),
    Part("epilogues.activations", LONG, 150),
    Part("cast_transpose.torch_compile", LONG, 330),
    Part("recipes.linear.speed", LONG, 57),
    Part("recipes.training.losses", LONG, 18),
    Part("split_k.random", LONG, 60),
    Part("axis_reduce.random", LONG, 70),
    Part("rows.random", LONG, 80),
    Part("defaults.split_k", LONG, 40),
    Part("defaults.epilogue", LONG, 60),
    Part("defaults.attention_merge", LONG, 60),
    Part("defaults.axis_reduce", LONG, 60),
    Part("defaults.cast_transpose", LONG, 40),
    Part("defaults.collective", LONG, 90),
    Part("split_k.costs", LONG, 40),
    Part("calls.new_sizes", LONG, 30),
    Part("calls.new_scalars", LONG, 3),
    Part("calls.compiled", LONG, 15),
    Part("calls.long_run", LONG, 90),
    Part("profiler.repeatability", LONG, 55),
    Part("profiler.cupti", LONG, 10),
    Part("profiler.scaling", LONG, 25),
    Part("own_kernels.timers", LONG, 6),
    Part("own_kernels.against_profile", LONG, 4),
    Part("own_kernels.recording_cost", LONG, 4),
    # Promises that yield no figure.
    Part("own_kernels.cheats", LONG, 5, is_on_page=False),
    Part("own_kernels.recorded_decode", LONG, 67, is_on_page=False),
    Part("calls.same_plans", LONG, 90, is_on_page=False),
    Part("split_k.bits", LONG, 90, is_on_page=False),
    Part("recipes.promises.bits", LONG, 10, is_on_page=False),
    Part("recipes.promises.memory", LONG, 10, is_on_page=False),
    Part("epilogues.memory", LONG, 3, is_on_page=False),
    Part("rows.memory", LONG, 3, is_on_page=False),
    Part("cast_transpose.memory", LONG, 5, is_on_page=False),
    Part("collective.memory", LONG, 3, is_on_page=False),
    Part("axis_reduce.scratch", LONG, 10, is_on_page=False),
    Part("cast_transpose.bank_conflicts", LONG, 20, is_on_page=False),
    Part("split_k.sanitizer", LONG, 60, is_on_page=False),
    Part("epilogues.sanitizer", LONG, 60, is_on_page=False),
    Part("rows.sanitizer", LONG, 60, is_on_page=False),
    Part("axis_reduce.sanitizer", LONG, 60, is_on_page=False),
    Part("cast_transpose.sanitizer", LONG, 60, is_on_page=False),
    Part("collective.sanitizer", LONG, 60, is_on_page=False),
    Part("endurance.random_calls", LONG, 300, is_on_page=False),
    Part("endurance.sanitizer", LONG, 300, is_on_page=False),
    # Every configuration's time, for work on a default rule.
    Part("attention.sweep", LONG, 28, is_on_page=False),
    Part("collective.epilogue_configurations", ON_REQUEST, 60, is_on_page=False),
    Part("recipes.casts.every_configuration", ON_REQUEST, 60, is_on_page=False),
    Part("recipes.experts.every_configuration", ON_REQUEST, 200, is_on_page=False),
]


def select(names: Sequence[str]) -> list[Part]:
    """Each name is a part's, or a module's, which stands for all of its parts but those that run on request."""
    for name in names:
        if not any(_is_named(part, name) for part in PARTS):
            raise ValueError(f"there is no part {name!r}; --list shows them")
    return [part for part in PARTS if any(_is_named(part, name) for name in names)]


def function_of(name: str) -> Callable[[], None]:
    module, _, function = name.rpartition(".")
    return getattr(import_module(f"benchmarks.{module}"), function)


def _is_named(part: Part, name: str) -> bool:
    return part.name == name or (part.name.startswith(f"{name}.") and part.form is not ON_REQUEST)
