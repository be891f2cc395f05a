"""A plan that was traced for one call must be, for any other that it serves, the plan made afresh.

Runs of calls change one thing at a time. Nothing is compiled or launched, so sizes may be as large as users' are.
"""

import itertools
import json
import math
import random
import struct
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from drawing import MICROSCALED, draw_flag, draw_flags, draw_layout, draw_subject
from helpers import F32

import opforge
from opforge.generator import Input, Launch, Operands, Option, Output, Plan, Scalar, Target, Tensor
from opforge.generator.team import TeamMemory
from opforge.manifest import dispatch, loader, stamp, tuning
from opforge.manifest.operation import definition_of
from opforge.manifest.registry import families
from opforge.runtime.device import GEOMETRY
from opforge.runtime.heap import Heap
from opforge.runtime.libraries.for_raw import RawArray
from opforge.runtime.peers import Seat

RUN = 100
TARGETS = Target("H200", 90, 132, 60 << 20, 32), Target("T4", 75, 40, 4 << 20), Target("5090", 120, 170, 96 << 20, 24)
SCALARS = (0, 0.0, -0.0, 1, 1.0, True, 0.1, -2.5, 3, 1e-60, 1e60, math.inf, math.nan, np.float32(0.3), 2j, "2", None)


def pytest_generate_tests(metafunc):
    if "batch" in metafunc.fixturenames:
        metafunc.parametrize("batch", range(-(-2 * metafunc.config.getoption("cases") // RUN)))


class Card:
    """Stands for a GPU, and notes what is allocated and launched on it."""

    is_host, ordinal = False, 0

    def __init__(self, target):
        self.target, self.events, self.traces = target, [], 0

    def launchers(self, device, definition, configuration, plan, pdl):
        self.traces += 1
        labels = [(str(configuration), launch.entry.name, pdl and launch.entry.waits) for launch in plan.launches]
        return [lambda *values, label=label: self.events.append((*label, *values)) for label in labels]

    def is_capturing(self, stream):
        return True

    def array(self, name, tensor):
        address = address_of(name, tensor)
        if isinstance(tensor, TeamMemory):
            peers = SimpleNamespace(device=self, address=address, layout=tensor, check=lambda: None, heap=Heap(0, None))
            return opforge.Team._of(Seat(peers, tensor))
        return RawArray(tensor, address, 0, self.allocate, home=self)

    def allocate(self, name, tensor):
        self.events.append((name, tensor.shape))
        return self.array(name, tensor)

    def run(self, dispatcher, call, stream=0):
        """The events, or the refusal."""
        self.events = []
        arrays = {name: self.array(name, value) for name, value in call.items() if isinstance(value, Tensor)}
        try:
            dispatcher.call((), call | arrays, stream)
        except opforge.OpforgeError as error:
            return type(error), str(error)
        return self.events


def address_of(name, tensor, places={}):  # noqa: B006
    return (places.setdefault(name, len(places) + 1) << 56) + tensor.alignment % 16


@pytest.fixture
def card(monkeypatch, tmp_path):
    made = Card(TARGETS[0])
    monkeypatch.setattr(loader, "launchers", made.launchers)
    monkeypatch.setenv("OPFORGE_TUNING", str(tmp_path / "tuning.json"))
    (tmp_path / "tuning.json").touch()
    monkeypatch.setattr(stamp, "_recent_until", 0)  # Or the last test's table would seem to change during this one.
    return made


def afresh(definition, target, call, stream):
    """The events, from the family's own rules on plain numbers."""
    own = {name: value for name, value in call.items() if name not in ("config", "pdl")}
    problem = definition.problem(**own)
    configuration = call.get("config") or tuning.tuned_or_default(definition, problem, target)
    plan = definition.plan(configuration, problem, target)
    tensors = {
        **problem.tensors,
        **({"scratch": Tensor.dense("s8", (plan.scratch_bytes,))} if plan.scratch_bytes else {}),
    }
    events = [(name, tensor.shape) for name, tensor in tensors.items() if call.get(name) is None]
    for launch in plan.launches:
        packed, pointers = launch.entry.parameters.pack(launch.arguments)
        for offset, name in pointers:
            struct.pack_into("Q", packed, offset, address_of(name, tensors[name]))
        pdl = loader.uses_pdl(target, call.get("pdl")) and launch.entry.waits
        label = str(configuration), launch.entry.name, pdl
        events.append((*label, bytes(packed) + GEOMETRY.pack(*launch.dimensions, launch.shared_bytes, stream)))
    return events


class Walk:
    """A call, and the changes of one thing that lead to the next."""

    def __init__(self, rng, op, target):
        self.rng, self.op, self.target, self.definition = rng, op, target, definition_of(op)
        self.stream, self.call, self.layouts, self.keywords = 0, None, {}, {}
        while self.call is None:
            self.try_flags(draw_flags(rng, op))

    def try_flags(self, flags):
        try:
            call = dict(self.definition.example(**flags))
            tensors = self.definition.problem(**call).tensors
        except opforge.OpforgeError:
            return
        if max(math.prod(max(extent, 1) for extent in tensor.shape) for tensor in tensors.values()) < 2**40:
            self.flags, self.call, self.tensors = flags, call, tensors

    def arguments(self):
        call = dict(self.call)
        for name, (seed, keeps_rows) in self.layouts.items():
            if name in self.tensors:
                is_input = not self.definition.writes(name)
                call[name] = draw_layout(random.Random(seed), self.tensors[name], is_input, keeps_rows)
        return call | self.keywords

    def step(self):
        changes = [self.nudge_size] * 12 + [self.new_flag, self.new_scalar, self.new_scalar] * 2
        self.rng.choice([*changes, self.new_layout, self.new_keyword, self.new_stream, self.new_table])()

    def nudge_size(self):
        name = self.rng.choice([flag.name for flag in families()[self.op.kind].flags if flag.values is int])
        size = self.flags[name]
        nearby = size + 1, size - 1, size + 16, 2 * size, size // 2, self.rng.randint(1, 2 ** self.rng.randint(1, 15))
        self.try_flags(self.flags | {name: max(self.rng.choice(nearby), 0)})

    def new_flag(self):
        flag = self.rng.choice(families()[self.op.kind].flags)
        self.try_flags(self.flags | {flag.name: draw_flag(self.rng, flag)})

    def new_scalar(self):
        names = [operand.name for operand in self.definition.operands if isinstance(operand, Scalar)]
        self.keywords = {name: value for name, value in self.keywords.items() if name not in names}
        if names:
            self.keywords[self.rng.choice(names)] = self.rng.choice((*SCALARS, *[self.rng.random()] * 20))

    def new_layout(self):
        name = self.rng.choice([name for name, each in self.tensors.items() if not isinstance(each, TeamMemory)])
        if not self.layouts.pop(name, None):
            self.layouts[name] = self.rng.random(), self.rng.random() < 0.5

    def new_keyword(self):
        name, value = self.rng.choice([("pdl", False), ("config", self.rng.choice(self.op.configurations))])
        if self.keywords.pop(name, None) is None:
            self.keywords[name] = value

    def new_stream(self):
        self.stream = self.rng.choice((0, 1 << 40, 1 << 41))

    def new_table(self):
        if self.definition.per_rank:
            return  # A team's calls keep the plans that they have.
        problem_class = self.definition.problem_class(self.definition.problem(**self.call))
        configuration = str(self.rng.choice(self.op.configurations))
        winner = tuning.Winner(self.target.name, self.op.name, problem_class, configuration, "", 1.0)
        tuning.add_winners(tuning.table_path(), [winner])
        time.sleep(2 * stamp.SECONDS_BETWEEN_LOOKS)


def test_near_identical_calls(card, batch):
    rng, op, _ = draw_subject(batch)
    take_a_walk(card, rng, op)


@pytest.mark.parametrize("name", MICROSCALED)
def test_near_identical_microscaled_calls(card, name):
    take_a_walk(card, random.Random(name), opforge.get(name))


def take_a_walk(card, rng, op):
    definition, card.target = definition_of(op), rng.choice(TARGETS)
    warm, walk = dispatch.Dispatcher(definition), Walk(rng, op, card.target)
    for number in range(RUN):
        call = walk.arguments()
        got = card.run(warm, call, walk.stream)
        if isinstance(got, list):
            assert got == afresh(definition, card.target, call, walk.stream), f"call {number}: {call}"
        if not isinstance(got, list) or number % 4 == 0:
            assert got == card.run(dispatch.Dispatcher(definition), call, walk.stream), f"call {number}: {call}"
        walk.step()


def dense(element, *shape):
    return Tensor.dense(element, shape)


TOKEN_COUNTS = {
    F32: lambda m: {"workspace": dense("f32", 8, m, 4096), "alpha": 1 / m, "out": dense("f32", m, 4096)},
    "reduce_add_linear_combination_swiglu_bf16_f32_e4m3": lambda m: {"workspace": dense("bf16", 2, m, 512), "scale": m},
    "axis_reduce_sum_bf16_f32_bf16": lambda m: {"x": dense("bf16", m, 4096), "axis": 1},
    "axis_reduce_sum_f32_f32_f32": lambda m: {"x": dense("f32", m, 4096), "axis": 0},
    "axis_reduce_max_f16_f32_f16": lambda m: {"x": dense("f16", 8, m, 1024), "axis": 0},
    "cast_transpose_dbias_bf16_e4m3": lambda m: {"x": dense("bf16", m, 4096), "scale": 448 / m},
    "quantize_transpose_vector_blockwise_bf16_e4m3": lambda m: {"x": dense("bf16", m, 7168), "epsilon": 1 / m},
    "attention_merge_f16_f32_f16": lambda m: {"values": dense("f16", 4, m, 32, 128), "lse": dense("f32", 4, m, 32)},
    "reduce_add_linear_combination_residual_rmsnorm_block128_f32_f32_e4m3": lambda m: {
        "x": dense("f32", 4, m, 4096),
        "axis": 0,
        "residual": dense("bf16", m, 4096),
        "eps": 1 / m,
        "scale_layout": "deepgemm",
    },
    "reduce_add_linear_combination_nvfp4_bf16_f32_e2m1": lambda m: {
        "x": dense("bf16", m, 4096),
        "scale": 2688 / m,
        "scale_layout": "torch",
    },
    "tile_sum_allreduce_bf16": lambda m: {"x": dense("bf16", 8, m, 4096), "team": TeamMemory.local(8)},
    "tile_allreduce_rmsnorm_bf16_f32_bf16": lambda m: {"x": dense("bf16", 8, m, 4096), "team": TeamMemory.local(8)},
    "tile_split_k_allreduce_f32_f32_bf16": lambda m: {
        "workspace": dense("f32", 2, 4, m, 4096),
        "team": TeamMemory.local(2),
    },
}


@pytest.mark.parametrize("name", TOKEN_COUNTS)
def test_a_few_plans_serve_every_token_count_and_scalar(card, name):
    definition, rng = definition_of(opforge.get(name)), random.Random(0)
    dispatcher = dispatch.Dispatcher(definition)
    for m in (rng.randint(1, 16384) for _ in range(150)):
        call = TOKEN_COUNTS[name](m)
        assert card.run(dispatcher, call) == afresh(definition, card.target, call, 0)
    assert card.traces <= 16


class Awkward(opforge.generator.Definition):
    """Its grid is whatever `rule` makes of a size and a scalar."""

    name, configurations = "awkward", ("only",)
    operands = Operands(
        Input("x", "f32", ("n",)), Scalar("factor", "f64"), Option("rule"), Output("out", "f32", ("n",))
    )
    entries = tilers = check_calls = None

    def plan(self, configuration, problem, target):
        count = problem.values["rule"](problem.tensors["x"].shape[0], problem.values["factor"])
        fields = [opforge.generator.Field.value("count", "f64"), opforge.generator.Field.value("twice", "s64", 2)]
        entry = opforge.generator.Entry("kernel", "", opforge.generator.Parameters("Arguments", fields), 32)
        return Plan([Launch(entry, (1,), {"count": count, "twice": count // 1})])


@pytest.mark.parametrize(
    "rule",
    [
        lambda n, f: math.log2(n),
        lambda n, f: len(range(n)) + len(str(n)) + len(f"{n:b} {f}"),
        lambda n, f: {n: 3}[n] + [1, 2, 3][n % 3] + hash(n),
        lambda n, f: np.ceil(n / 3) + np.int64(7) * n + np.float32(0.1) * f,
        lambda n, f: len(json.dumps([n, f])),
        lambda n, f: n / 7 * f - (f if f > 1 else 1 / f),
        lambda n, f: (n ^ 5) + (n & 6 | 1) + (~n >> 1) + n**2 + 2**n + abs(3 - n) + round(f) + abs(f),
        lambda n, f: 100 // n + 100 % n + divmod(n, 3)[0] + n // -2 + (1 << n) + max(n, 6) + bool(n - 4),
        lambda n, f: math.ceil(n / 3) + math.floor(f) + math.gcd(n, 12) + sum(itertools.repeat(1, n)),
        lambda n, f, memo={}: memo.setdefault(n, n + 1),
    ],
)
def test_a_family_may_do_anything_with_its_numbers(card, rule):
    definition = Awkward()
    dispatcher = dispatch.Dispatcher(definition)
    for n, factor in itertools.product((3, 4, 5, 12, 4, 9, 13), (0.5, 2.0, 0.75)):
        call = {"x": dense("f32", n), "factor": factor, "rule": rule}
        assert card.run(dispatcher, call) == afresh(definition, card.target, call, 0)


def test_a_family_that_declares_nothing_sees_plain_numbers_and_keeps_each_plan(card):
    class Undeclared(Awkward):
        operands = 2  # The name was free in release 0.1.

        def problem(self, x, factor):
            assert type(x.shape[0]) is int and type(factor) is float
            return SimpleNamespace(tensors={"x": x, "out": x}, values={"factor": factor, "rule": math.copysign})

    definition = Undeclared()
    dispatcher = dispatch.Dispatcher(definition)
    for n, factor in list(itertools.product((3, 4, 5), (0.0, -0.0, 2.0))) * 2:
        call = {"x": dense("f32", n), "factor": factor}
        assert card.run(dispatcher, call) == afresh(definition, card.target, call, 0)
    assert card.traces == 9


def test_old_plans_leave_one_at_a_time(card, monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_PLANS", 4)
    dispatcher = dispatch.Dispatcher(definition_of(opforge.get("axis_reduce_sum_f32_f32_f32")))
    calls = [{"x": dense("f32", *[2] * rank), "axis": axis} for rank in (2, 3, 4) for axis in (0, 1)]
    for call in calls + calls[2:]:
        card.run(dispatcher, call)
    assert card.traces == 6 and len(dispatcher._forms) == 2
    card.run(dispatcher, calls[0])
    assert card.traces == 7


def test_a_null_address_is_refused_after_a_good_call(card):
    dispatcher = dispatch.Dispatcher(definition_of(opforge.get(F32)))
    workspace = card.array("workspace", dense("f32", 2, 8))
    dispatcher.call((workspace,), {}, 0)
    with pytest.raises(ValueError, match="workspace has no memory"):
        dispatcher.call((replace(workspace, address=0),), {}, 0)
