/* A stand-in for the CUDA driver: it launches nothing, and keeps what it was asked to. */
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

struct seen {
  const char* symbol;
  unsigned geometry[7], cluster, pdl;
  void* stream;
  unsigned char arguments[1024];
};

struct seen launches[16];
int launch_count, argument_bytes = 8, device, has_context = 1;
static const char* const names[] = {"NVIDIA H200", "NVIDIA H100 80GB HBM3", "Tesla T4", "NVIDIA GH200", "NVIDIA L4"};
static const int archs[] = {90, 90, 75, 90, 89};

CUresult cuCtxGetDevice(CUdevice* current) {
  *current = device;
  return has_context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice of) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? archs[of] / 10 : archs[of] % 10;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice of) { return strncpy(name, names[of], length), CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult error, const char** name) { return *name = "AN_ERROR", CUDA_SUCCESS; }

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option* a, void** b, unsigned c, CUlibraryOption* d,
                           void** e, unsigned f) {
  return memcmp(code, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) { return *kernel = (CUkernel)name, CUDA_SUCCESS; }

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  struct seen* const seen = &launches[launch_count++ % 16];
  seen->symbol = (const char*)function;
  memcpy(seen->geometry, config, sizeof(seen->geometry));
  memcpy(seen->arguments, parameters[0], argument_bytes);
  seen->stream = config->hStream;
  seen->cluster = 1;
  seen->pdl = 0;
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const CUlaunchAttribute* const attribute = &config->attrs[i];
    if (attribute->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) seen->cluster = attribute->value.clusterDim.x;
    if (attribute->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) seen->pdl = 1;
  }
  return CUDA_SUCCESS;
}

/* For examples/from_c. */
CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* found, int ordinal) { return *found = ordinal, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice of) { return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }
CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) { return *address = (CUdeviceptr)calloc(bytes, 1), CUDA_SUCCESS; }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) { return memcpy((void*)to, from, bytes), CUDA_SUCCESS; }
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) { return memcpy(to, (void*)from, bytes), CUDA_SUCCESS; }
