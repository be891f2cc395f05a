/* The only part that calls the driver. Kernels are loaded as libraries, which serve every context. */
#define REMEMBERED_DEVICES 64

/* Threads that race to fill these store equally good values. A target is stored plus 1. */
static ATOMIC(int) targets_by_device[REMEMBERED_DEVICES];
static ATOMIC(CUkernel) loaded_kernels[KERNEL_COUNT + 1];

static opforge_status checked(CUresult result) {
  const char* name = NULL;
  if (result == CUDA_SUCCESS) return OPFORGE_SUCCESS;
  cuGetErrorName(result, &name);
  return refuse(OPFORGE_ERROR_DRIVER, "the CUDA driver reports %s", name ? name : "an unknown error");
}

/* The card of this name, or else the first of its architecture. */
static opforge_status look_for_target(CUdevice device, int* found) {
  int major = 0, minor = 0;
  char name[256] = "";
  CUresult result = cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  if (!result) result = cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  if (!result) result = cuDeviceGetName(name, sizeof(name), device);
  if (result) return checked(result);
  for (int target = 0; target < TARGET_COUNT; ++target) {
    const int has_arch = targets[target].arch == 10 * major + minor;
    if (has_arch && (*found < 0 || !strcmp(targets[target].name, name))) *found = target;
  }
  if (*found >= 0) return OPFORGE_SUCCESS;
  return refuse(OPFORGE_ERROR_DEVICE, "%s is sm_%d%d, which was not exported; add it to --arch", name, major, minor);
}

static opforge_status current_target(int* target) {
  CUdevice device;
  const CUresult result = cuCtxGetDevice(&device);
  if (result == CUDA_ERROR_INVALID_CONTEXT || result == CUDA_ERROR_NOT_INITIALIZED) {
    return refuse(OPFORGE_ERROR_NO_CONTEXT, "this thread has no current CUDA context; call cudaSetDevice or cuCtxSetCurrent");
  }
  if (result) return checked(result);
  const int is_remembered = device >= 0 && device < REMEMBERED_DEVICES;
  *target = is_remembered ? targets_by_device[device] - 1 : -1;
  if (*target >= 0) return OPFORGE_SUCCESS;
  const opforge_status status = look_for_target(device, target);
  if (!status && is_remembered) targets_by_device[device] = *target + 1;
  return status;
}

static opforge_status load(int number) {
  CUlibrary library;
  CUkernel kernel = loaded_kernels[number];
  if (kernel) return OPFORGE_SUCCESS;
  CUresult result = cuLibraryLoadData(&library, kernels[number].cubin, NULL, NULL, 0, NULL, NULL, 0);
  if (!result) result = cuLibraryGetKernel(&kernel, library, kernels[number].symbol);
  if (!result) loaded_kernels[number] = kernel;
  return checked(result);
}

static opforge_status start(struct launch* launch, int pdl, CUstream stream) {
  CUlaunchAttribute attributes[2];
  CUlaunchConfig config;
  memset(attributes, 0, sizeof(attributes));
  memset(&config, 0, sizeof(config));
  config.gridDimX = launch->geometry[0];
  config.gridDimY = launch->geometry[1];
  config.gridDimZ = launch->geometry[2];
  config.blockDimX = launch->geometry[3];
  config.blockDimY = launch->geometry[4];
  config.blockDimZ = launch->geometry[5];
  config.sharedMemBytes = launch->geometry[6];
  config.hStream = stream;
  config.attrs = attributes;
  if (pdl && launch->waits) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[config.numAttrs++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (launch->cluster > 1) {
    CUlaunchAttribute* const cluster = &attributes[config.numAttrs++];
    cluster->id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster->value.clusterDim.x = launch->cluster;
    cluster->value.clusterDim.y = cluster->value.clusterDim.z = 1;
  }
  void* parameter = launch->arguments;
  const CUkernel kernel = loaded_kernels[launch->kernel];
  return checked(cuLaunchKernelEx(&config, (CUfunction)kernel, &parameter, NULL));
}

static opforge_status require_scratch(const opforge_operation* operation, const struct call* call) {
  const int64_t low = (int64_t)(uintptr_t)call->scratch, high = low + call->scratch_bytes;
  if (!call->scratch_bytes) return OPFORGE_SUCCESS;
  if (!low) return refuse(OPFORGE_ERROR_NULL, "scratch is null, and the call needs %lld bytes", (long long)call->scratch_bytes);
  if (low % WIDEST_ACCESS) return refuse(OPFORGE_ERROR_ALIGNMENT, "scratch must be aligned to %d bytes", WIDEST_ACCESS);
  for (int place = 0; place < operation->operand_count; ++place) {
    if (call->arrays[place] && call->lows[place] < high && low < call->highs[place]) {
      return refuse(OPFORGE_ERROR_OVERLAP, "scratch overlaps %s; give it memory of its own", operation->operands[place].name);
    }
  }
  return OPFORGE_SUCCESS;
}

opforge_status opforge_run(const opforge_operation* operation, const void* arguments, void* scratch, CUstream stream) {
  struct call call;
  int target = 0;
  call.scratch = scratch;
  opforge_status status = read_call(operation, arguments, &call);
  if (!status) status = current_target(&target);
  if (!status) status = make_plan(operation, target, &call);
  if (!status) status = require_scratch(operation, &call);
  if (status) return status;
  const int pdl = call.common.pdl != 0 && targets[target].arch >= 90;
  for (int i = 0; i < call.launch_count && !status; ++i) status = load(call.launches[i].kernel);
  for (int i = 0; i < call.launch_count && !status; ++i) status = start(&call.launches[i], pdl, stream);
  return status;
}
