"""The self-test's epilogues, and its calls in the heap. test_process_group.py runs the whole command."""

from random import Random

import pytest
from helpers import each_member, exhaustive

import opforge
from opforge.manifest import loader
from opforge.runtime.device import open_device

torch = pytest.importorskip("torch")
self_test = pytest.importorskip("opforge.profiler.self_test")


def test_the_default_and_every_configuration_that_any_gpu_can_run_are_drawn():
    rng, op = Random(0), opforge.get("tile_allreduce_residual_rmsnorm_bf16_f32_bf16")
    cases = [self_test._draw(rng, 8, 3 << 20, is_one_rank=True) for _ in range(6000)]
    drawn = {case.config for case in cases if isinstance(case, self_test.EpilogueCase)}
    assert drawn == {None, *(str(each) for each in op.configurations if each.tiling.blocks == 1)}


@pytest.mark.parametrize(
    ("config", "heap"), [("two_shot_eager_row_t128_g1", "none"), ("two_shot_block_row_t32_g1", "x")]
)
@pytest.mark.parametrize("element", ["bf16", exhaustive("f32")])
def test_ranks_give_what_is_expected_and_launch_only_kernels_that_were_loaded(element, config, heap, monkeypatch):
    pools = {"bf16": torch.randn(3, 2000).bfloat16(), "f32": torch.randn(3, 2000)}
    case = self_test.EpilogueCase(element, start=8, rows=3, width=200, config=config, late_rank=0, heap=heap)
    expected, host = case.expected(pools), open_device(None)
    outs = torch.zeros(3, *expected.shape, dtype=expected.dtype)
    launched, plan_kernels = [], loader.plan_kernels

    def noted(*arguments):
        kernels = plan_kernels(*arguments)
        launched.extend(kernels)
        return kernels

    monkeypatch.setattr(loader, "plan_kernels", noted)
    with opforge.Team.local(3, timeout=60) as team:
        heaps = team.empty((3, 2, 600), torch.float32)
        assert each_member(team, host, lambda m, _: case.call(m, pools, outs[m.rank], heaps[m.rank])) == [None] * 3
    assert all(torch.equal(out, expected) for out in outs)
    assert launched and set(launched) <= set(case.kernels())
    assert {kernel.symbol.endswith("_from_heap") for kernel in launched} == {heap == "x"}


@pytest.mark.parametrize("heap", ["x", "both", "in place"])
def test_a_call_in_the_heap_gives_what_is_expected_by_a_kernel_that_copies_nothing(heap, monkeypatch):
    pools = {"bf16": torch.randn(3, 9000).bfloat16()}
    case = self_test.Case("allreduce", "bf16", 3, 8000, {"op": "sum", "config": "two_shot_block"}, 0, heap)
    outs, launched, plan_kernels = torch.zeros(3, 8000, dtype=torch.bfloat16), [], loader.plan_kernels

    def noted(definition, configuration, plan):
        launched.extend(launch.entry.name for launch in plan.launches)
        return plan_kernels(definition, configuration, plan)

    def call(member, _):
        case.call(member, pools, outs[member.rank], member.empty((2, 8000), torch.float32))

    monkeypatch.setattr(loader, "plan_kernels", noted)
    with opforge.Team.local(3, timeout=60) as team:
        assert each_member(team, open_device(None), call) == [None] * 3
    assert (outs == case.expected(pools)).all()
    assert set(launched) == {"dense_from_heap" if heap == "x" else "dense_within_heap"}
