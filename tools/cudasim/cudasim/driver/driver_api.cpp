// The driver's own functions, as Triton and Inductor use them. A context is its device's index plus one.
#include "state.h"

extern "C" {

#define OK(...) { return __VA_ARGS__, CUDA_SUCCESS; }
CUresult cuInit(unsigned) OK(0)
CUresult cuDriverGetVersion(int* version) OK(*version = setting("CUDASIM_DRIVER"))
CUresult cuDeviceGetCount(int* count) OK(*count = devices())
CUresult cuDeviceGet(CUdevice* out, int index) OK(*out = index)
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) OK(*value = attribute(which))
CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice index) OK(*out = CUcontext(u64(index + 1)))
CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned* flags, int* active) OK(*flags = 0, *active = state().active[index])
CUresult cuCtxGetCurrent(CUcontext* out) OK(*out = CUcontext(u64(has_context ? device + 1 : 0)))
CUresult cuCtxSetCurrent(CUcontext context) OK(context ? (device = u64(context) - 1, bind()) : void(has_context = false))
CUresult cuCtxGetDevice(CUdevice* out) { return *out = device, has_context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuCtxGetLimit(size_t* value, CUlimit) OK(*value = 0)
CUresult cuCtxSetLimit(CUlimit, size_t) OK(0)
CUresult cuGetErrorString(CUresult error, const char** text) OK(*text = cudaGetErrorString(Error(error)))
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) OK(0)
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) OK(0)
CUresult cuModuleUnload(CUmodule module) OK(((Module*)module)->device = -1)

CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute, CUdeviceptr address) {
  return region_of(address) ? *(u64*)out = address, CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleLoadData(CUmodule* out, const void* image) {
  auto* elf = (const char*)image;
  auto end = [&](int offset, int size) { return *(u64*)(elf + offset) + *(uint16_t*)(elf + size) * *(uint16_t*)(elf + size + 2); };
  size_t size = memcmp(elf, "\177ELF", 4) ? 0 : std::max(end(0x20, 0x36), end(0x28, 0x3A));
  *out = (CUmodule) new Module{std::string(elf, size), device};
  return has_context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuModuleLoad(CUmodule* out, const char* path) {
  std::string image(64 << 20, 0);
  FILE* file = fopen(path, "rb");
  if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
  fread(image.data(), 1, image.size(), file), fclose(file);
  return cuModuleLoadData(out, image.data());
}

CUresult cuModuleGetFunction(CUfunction* out, CUmodule handle, const char* name) {
  auto* module = (Module*)handle;
  *out = (CUfunction) new Module*(module);
  return CUresult(python("get_function", *out, module->image.data(), module->image.size(), name));
}

CUresult cuFuncGetAttribute(int* out, CUfunction_attribute which, CUfunction f) {
  return CUresult(python("function_attribute", out, which, f));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction f, void** args, void**) {
  if (is_dependent(*c) && capability() < 90) return CUDA_ERROR_NOT_SUPPORTED;
  if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
  const int owner = stream_of(c->hStream)->device;
  if ((*(Module**)f)->device != owner) return CUDA_ERROR_INVALID_HANDLE;
  Error before = last_error;
  Error error = dry ? submit(c->hStream, nullptr)
                    : python("launch", f, owner, c->hStream, args, c->sharedMemBytes, is_dependent(*c), c->gridDimX,
                             c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ);
  return last_error = before, CUresult(error);
}

CUresult cuLaunchKernel(CUfunction f, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream stream, void** args, void**) {
  const CUlaunchConfig config = {x, y, z, bx, by, bz, shared, stream};
  return cuLaunchKernelEx(&config, f, args, nullptr);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* dims, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
  if (dry) return CUDA_SUCCESS;
  return CUresult(python("encode_tensor_map", map, type, rank, address, dims, strides, box, steps, interleave, swizzle, fill));
}

}  // extern "C"
