"""Arrays that opforge knows through DLPack alone."""

import weakref

import numpy as np
import pytest
from helpers import F32

import opforge


class Lender:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldLender(Lender):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class Copier(Lender):
    """Exports a copy, and spoils it when it is released."""

    def __dlpack__(self, **options):
        memory = self.array.copy()
        exported = memory.view()
        weakref.finalize(exported, memory.fill, -1)
        return exported.__dlpack__(**options)


@pytest.mark.parametrize("lender", [Lender, OldLender, Copier])
def test_an_export_is_held_until_it_has_been_read(device, lender):
    out = np.zeros((), np.float32)
    for _ in range(2):
        assert opforge.reduce(lender(np.ones(4000, np.float32)), "sum", out=(given := Lender(out))) is given
        assert out == 4000


def test_an_output_that_exports_a_copy_or_is_read_only_is_refused():
    w, out = np.ones((2, 8), np.float32), np.zeros(8, np.float32)
    with pytest.raises(ValueError, match="out exports a copy"):
        opforge.split_k_reduce(w, out=Copier(out))
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        opforge.split_k_reduce(w, out=Lender(out))


def test_scratch_is_found_but_an_output_is_not(device):
    x, out = np.ones(100_000, np.float32), np.zeros((), np.float32)
    opforge.reduce(Lender(x), "sum", out=Lender(out))
    assert out == 100_000
    with pytest.raises(TypeError, match="cannot make for a Lender"):
        opforge.reduce(Lender(x), "sum")


def test_a_bound_launch_borrows_again():
    w, out = np.ones((2, 8), np.float32), np.zeros(8, np.float32)
    launch = opforge.get(F32).bind(Copier(w), out=Lender(out))
    w[...] = 3
    launch()
    assert (out == 6).all()


def test_a_type_that_opforge_lacks_is_named():
    with pytest.raises(opforge.OpforgeError, match="x: uint16 is not a supported"):
        opforge.reduce(Lender(np.ones(4, np.uint16)), "sum")


@pytest.mark.parametrize("kind", ["float8_e4m3fn", "float8_e5m2", "bfloat16"])
def test_narrow_types(device, kind):
    torch = pytest.importorskip("torch")
    place = "cpu" if device.is_host else "cuda"
    out = torch.zeros(16, device=place).to(getattr(torch, kind))
    opforge.split_k_reduce(Lender(torch.ones(3, 16, device=place)), out=Lender(out))
    assert (out.float() == 3).all()


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True])
def test_on_a_gpu_a_copy_and_scratch_outlive_the_work(captured):
    torch = pytest.importorskip("torch")

    class GpuCopier(Lender):
        def __dlpack__(self, **options):
            with torch.cuda.stream(torch.cuda.default_stream()):
                return copies.pop().__dlpack__(stream=-1)

    x, out, side = torch.ones(1 << 22, device="cuda"), torch.zeros((), device="cuda"), torch.cuda.Stream()
    opforge.reduce(x, "sum")
    copies, graph = [x.clone() for _ in range(3)], torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side) if captured else torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
        opforge.get("axis_reduce_sum_f32_f32_f32")(GpuCopier(x), out=out)
    reusers = [torch.zeros_like(x) for _ in range(4)]
    if captured:
        graph.replay()
    torch.cuda.synchronize()
    assert out == x.numel() and not any(each.any() for each in reusers)
