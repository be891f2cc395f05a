"""Any family, operation, configuration, shape, strides, offset and special values, against the reference.

It knows the families through their contract alone. `--cases=20000` draws more; each batch is seeded by its number.
"""

import math
import random

import numpy as np
import pytest
from drawing import EXHAUSTIVE_CASES, MICROSCALED, draw_flags, draw_layout, draw_subject

import opforge
from opforge.generator.team import TeamMemory
from opforge.manifest import loader
from opforge.manifest.operation import definition_of
from opforge.profiler.runners import kernel_runner
from opforge.profiler.verify import find_fault
from opforge.profiler.workspace import Workspace

BATCH = 40
MOST_ELEMENTS = MOST_THREADS = 150_000
SPECIALS = (0.0, -0.0, math.nan, 448, 465, 1e-7, 1e-38, 1e-42)
# In some type. A gate does without: where its function underflows, its product with an infinity may be NaN or infinite.
INFINITE = (math.inf, -math.inf, 65504)


def pytest_generate_tests(metafunc):
    if "batch" in metafunc.fixturenames:
        metafunc.parametrize("batch", range(-(-metafunc.config.getoption("cases") // BATCH)))


class WithSpecialValues(Workspace):
    def _fill(self, name, span, distribution, seed):
        super()._fill(name, span, distribution, seed)
        rng = np.random.default_rng(seed)
        if span.size > 1 and self.problem.tensors[name].element.category == "real" and seed[0] % 2:
            with np.errstate(all="ignore"):
                span[rng.integers(span.size, size=4)] = rng.choice(
                    SPECIALS + INFINITE * ("glu_" not in self.definition.name), 4
                )


def draw_call(rng, op, configuration, target):
    definition = definition_of(op)
    while True:
        try:
            call = dict(definition.example(**draw_flags(rng, op)))
            arrays = {n: t for n, t in definition.problem(**call).tensors.items() if not isinstance(t, TeamMemory)}
        except opforge.OpforgeError:
            continue  # Such as 705 ranks, or a gate of odd width.
        if max(math.prod(max(extent, 1) for extent in tensor.shape) for tensor in arrays.values()) > MOST_ELEMENTS:
            continue
        keeps_rows = rng.random() < 0.5
        for name, tensor in arrays.items():
            if rng.random() < 0.6:
                call[name] = draw_layout(rng, tensor, not definition.writes(name), keeps_rows)
        problem = definition.problem(**call)
        if definition.refusal(configuration, problem) is None:
            launches = definition.plan(configuration, problem, target).launches
            if sum(math.prod(launch.dimensions) for launch in launches) <= MOST_THREADS:
                return call


def test_an_exhaustive_run_draws_every_class_of_operation():
    drawn = [draw_subject(batch)[1] for batch in range(EXHAUSTIVE_CASES // BATCH)]
    assert {type(definition_of(op)) for op in drawn} == {type(definition_of(op)) for op in opforge.Manifest().find()}


def test_any_call(device, batch):
    hold_to_the_reference(device, *draw_subject(batch), first_seed=batch * BATCH)


@pytest.mark.parametrize("name", MICROSCALED)
def test_any_microscaled_call(device, name):
    rng, op = random.Random(name), opforge.get(name)
    hold_to_the_reference(device, rng, op, rng.choice(op.configurations), first_seed=0)


def hold_to_the_reference(device, rng, op, configuration, first_seed):
    definition = definition_of(op)
    calls = [draw_call(rng, op, configuration, device.target) for _ in range(BATCH)]
    plans = [definition.plan(configuration, definition.problem(**call), device.target) for call in calls]
    loader.load(device, [kernel for plan in plans for kernel in loader.plan_kernels(definition, configuration, plan)])
    for number, call in enumerate(calls):
        workspace = WithSpecialValues(device, definition, call, seed=first_seed + number)
        kernel_runner(workspace, definition, configuration, rng.random() < 0.5 and device.target.arch >= 90)([0], 0)
        device.synchronize()
        assert find_fault(workspace) is None, f"{op.name} {configuration}, call {number}: {call}"
