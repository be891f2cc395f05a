"""A softmax kernel of your own, in a CuPy RawKernel, on opforge's block reductions. Needs a GPU."""

import cupy

import opforge

SOURCE = r"""
extern "C" __global__ void softmax(const float* x, float* out, int n) {
  const long long row = (long long)blockIdx.x * n;
  const float largest = opforge::block_reduce<opforge::Max>(x, row, n);
  float mine = 0;
  for (int j = threadIdx.x; j < n; j += blockDim.x) mine += expf(x[row + j] - largest);
  const float total = opforge::block_reduce<opforge::Sum>(mine);
  for (int j = threadIdx.x; j < n; j += blockDim.x) out[row + j] = expf(x[row + j] - largest) / total;
}
"""
softmax = cupy.RawKernel(opforge.device_header("reduce") + SOURCE, "softmax", options=("-std=c++17",))

x = cupy.linspace(-50, 50, 64 * 1000, dtype=cupy.float32).reshape(64, 1000)
out = cupy.empty_like(x)
softmax((len(x),), (100,), (x, out, cupy.int32(x.shape[1])))  # Any block size will do.

shifted = cupy.exp(x - x.max(1, keepdims=True))
cupy.testing.assert_allclose(out, shifted / shifted.sum(1, keepdims=True), rtol=1e-5)
print(f"Each row sums to {float(opforge.reduce(out, 'sum')) / len(x):.4f}")
