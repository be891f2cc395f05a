from types import SimpleNamespace

import pytest
from helpers import F32

import opforge
from opforge import split_k_reduce

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu

LATE_PRODUCER = r"""
extern "C" __global__ void produce(float* w, int count, float* c, float* alpha) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (const long long start = clock64(); clock64() - start < 20000000;) {}
  for (int i = threadIdx.x; i < count; i += blockDim.x) w[i] = 1, c[i % 256] = 2, *alpha = 3;
}
"""


def test_work_goes_on_the_current_or_given_stream():
    w, stream = cupy.zeros((4, 1 << 22), "f"), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        for _ in range(50):
            w += 1
        outs = [split_k_reduce(w[:, ::-1])]
    outs.append(split_k_reduce(w, stream=stream))
    stream.synchronize()
    assert all(isinstance(out, cupy.ndarray) and (out == 200).all() for out in outs)


def test_two_libraries_must_agree_on_the_stream():
    torch = pytest.importorskip("torch")
    w, out = torch.ones(2, 8, device="cuda"), cupy.zeros(8, "f")
    assert (split_k_reduce(w, out=out) == 2).all()
    with cupy.cuda.Stream(), pytest.raises(ValueError, match="different streams"):
        split_k_reduce(w, out=out)


def test_the_cuda_array_interface_alone_is_enough():
    w, out = cupy.ones((3, 4, 8), "f")[:, :, 1:], cupy.zeros((4, 7), "f")
    bare = [SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__) for array in (w, out)]
    split_k_reduce(bare[0], out=bare[1])
    assert (out == 3).all()


@pytest.mark.parametrize("config", ["registers_t128_v1_r1_d16_cs", "staged_t128_v4_c32_d64_s5"])
def test_nothing_is_read_before_a_late_producer_has_finished(config):
    if int(cupy.cuda.Device().compute_capability) < 90:
        pytest.skip("pdl needs sm_90")
    w, c, alpha = cupy.zeros((16, 256), "f"), cupy.zeros(256, "f"), cupy.zeros(1, "f")
    launch = opforge.get(F32).bind(w, source=c, alpha=alpha, beta=1, config=config, pdl=True)
    with cupy.cuda.Stream():
        cupy.RawKernel(LATE_PRODUCER, "produce")((1,), (256,), (w, cupy.int32(w.size), c, alpha))
        assert (launch() == 50).all()


def test_fp8_outputs_are_bytes_and_can_be_passed_in_again():
    x = cupy.ones((32, 64), "f")
    first = opforge.cast_transpose(x, "e4m3")
    assert first.out.dtype == cupy.uint8 and (first.out == 0x38).all()
    assert (opforge.cast_transpose(x, "e4m3", scale=2.0, out=first.out).out == 0x40).all()
