/* Prints the host's microseconds for opforge_run, and for a bare cuLaunchKernel of the same kernel and arguments. */
#include <stdlib.h>
#include <time.h>

#include "opforge.c"

enum { BURSTS = 101, CALLS = 200 };

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static int rising(const void* a, const void* b) { return (*(const double*)a > *(const double*)b) * 2 - 1; }

int main(void) {
  CUcontext context;
  CUstream stream;
  CUdeviceptr w, d;
  CUfunction function;
  if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
  if (cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) || cuMemAlloc(&w, 1 << 22) || cuMemAlloc(&d, 1 << 20)) return 1;

  const opforge_operation* operation = &operations[0];
  opforge_split_k_arguments a = opforge_split_k_defaults();
  a.workspace = (opforge_tensor){(void*)w, 3, {8, 16, 4096}, {16 * 4096, 4096, 1}};
  a.out = (opforge_tensor){(void*)d, 2, {16, 4096}, {4096, 1}};
  struct call call;
  if (opforge_run(operation, &a, NULL, stream) || read_call(operation, &a, &call) || make_plan(operation, 0, &call)) return 1;
  if (cuKernelGetFunction(&function, loaded_kernels[call.launches[0].kernel])) return 1;
  const unsigned* g = call.launches[0].geometry;
  void* parameter = call.launches[0].arguments;

  double times[2][BURSTS];
  int failures = 0;
  for (int burst = 0; burst < 2 * BURSTS; ++burst) {
    cuCtxSynchronize();
    const double start = now();
    for (int i = 0; i < CALLS; ++i) {
      if (burst % 2) {
        failures += !!cuLaunchKernel(function, g[0], g[1], g[2], g[3], g[4], g[5], g[6], stream, &parameter, NULL);
      } else {
        failures += !!opforge_run(operation, &a, NULL, stream);
      }
    }
    times[burst % 2][burst / 2] = (now() - start) / CALLS;
  }
  for (int i = 0; i < 2; ++i) {
    qsort(times[i], BURSTS, sizeof(double), rising);
    printf("%f\n", times[i][BURSTS / 2]);
  }
  return failures != 0;
}
