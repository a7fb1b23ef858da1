// Kernels that nvcc embedded in a module.
#include "state.h"

namespace {

thread_local struct { dim3 grid, block; size_t shared; cudaStream_t stream; } configuration;

Error launch(const void* function, dim3 grid, dim3 block, void** args, size_t shared, void* stream, bool dependent = false) {
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535) return fail(cudaErrorInvalidConfiguration);
  if (dry) return submit(stream, nullptr);
  auto [binary, name] = state().kernels[function];
  if (name && strstr(name, "spin_kernel")) return submit(stream, [] { return cudaSuccess; });
  if (stream_of(stream)->device != device) return fail(cudaErrorInvalidResourceHandle);
  return python("launch_embedded", binary, name, device, stream, args, shared, dependent, grid.x, grid.y, grid.z, block.x,
                block.y, block.z);
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void* wrapper) { return (void**)wrapper; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void** wrapper, const char* host, char*, const char* name) { state().kernels[host] = {wrapper[1], name}; }
Error __cudaGetKernel(const void** kernel, const void* function) { return *kernel = function, cudaSuccess; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  return configuration = {grid, block, shared, stream}, 0;
}

Error __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  auto& c = configuration;
  return *grid = c.grid, *block = c.block, *shared = c.shared, *stream = c.stream, cudaSuccess;
}

Error __cudaLaunchKernel(const void* f, dim3 grid, dim3 block, void** args, size_t shared, cudaStream_t stream) {
  return launch(f, grid, block, args, shared, stream);
}

Error cudaLaunchKernel(const void* f, dim3 grid, dim3 block, void** args, size_t shared, cudaStream_t stream) {
  return launch(f, grid, block, args, shared, stream);
}

Error cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* f, void** args) {
  return launch(f, c->gridDim, c->blockDim, args, c->dynamicSmemBytes, c->stream, is_dependent(*c));
}

Error cudaFuncSetAttribute(const void*, cudaFuncAttribute which, int value) {
  return which == cudaFuncAttributeMaxDynamicSharedMemorySize && value > attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) ? fail(cudaErrorInvalidValue) : cudaSuccess;
}

Error cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  return out->numRegs = 64, out->maxThreadsPerBlock = 1024, out->ptxVersion = out->binaryVersion = capability(), cudaSuccess;
}

Error cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) { return *blocks = 2, cudaSuccess; }
Error cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) { return *blocks = 2, cudaSuccess; }

Error cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned, unsigned long long,
                                       cudaDriverEntryPointQueryResult* status) {
  if (status) *status = cudaDriverEntryPointSuccess;
  if (!(*out = dlsym(RTLD_DEFAULT, (std::string(name) + "_v2").c_str()))) *out = dlsym(RTLD_DEFAULT, name);
  if (!*out && !strncmp(name, "cuLogs", 6)) *out = (void*)+[] { return 0; };
  if (!*out) *out = (void*)+[] { return cudasim_missing("a function of the driver"); };
  return cudaSuccess;
}

}  // extern "C"
