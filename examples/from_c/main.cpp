// Finds an exported operation by name, runs it, and checks the result.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "opforge.h"

static void require(CUresult result) {
  if (result == CUDA_SUCCESS) return;
  std::fprintf(stderr, "CUDA error %d\n", result);
  std::exit(2);
}

int main() {
  const int64_t partitions = 8, m = 16, n = 4096;
  std::vector<float> workspace(partitions * m * n), out(m * n);
  for (size_t i = 0; i < workspace.size(); ++i) workspace[i] = 1 + i % 251;

  CUdevice device;
  CUcontext context;
  CUdeviceptr device_workspace, device_out;
  require(cuInit(0));
  require(cuDeviceGet(&device, 0));
  require(cuDevicePrimaryCtxRetain(&context, device));
  require(cuCtxSetCurrent(context));
  require(cuMemAlloc(&device_workspace, workspace.size() * sizeof(float)));
  require(cuMemAlloc(&device_out, out.size() * sizeof(float)));
  require(cuMemcpyHtoD(device_workspace, workspace.data(), workspace.size() * sizeof(float)));

  const opforge_operation* operation = opforge_get("reduce_add_linear_combination_f32_f32_f32");
  opforge_split_k_arguments arguments = opforge_split_k_defaults();
  arguments.workspace = {reinterpret_cast<void*>(device_workspace), 3, {partitions, m, n}, {m * n, n, 1}};
  arguments.out = {reinterpret_cast<void*>(device_out), 2, {m, n}, {n, 1}};
  arguments.alpha = 0.5;

  // Split-K needs no scratch; for other families, ask opforge_scratch_bytes.
  if (const opforge_status status = opforge_run(operation, &arguments, nullptr, nullptr)) {
    std::fprintf(stderr, "%s\n", opforge_status_text(status));
    return 2;
  }
  require(cuMemcpyDtoH(out.data(), device_out, out.size() * sizeof(float)));

  size_t right = 0;
  for (size_t i = 0; i < out.size(); ++i) {
    float sum = 0;
    for (int64_t k = 0; k < partitions; ++k) sum += workspace[k * m * n + i];
    right += out[i] == 0.5f * sum;
  }
  std::printf("%zu of %zu sums are right\n", right, out.size());
  return right != out.size();
}
