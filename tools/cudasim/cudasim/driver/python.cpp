// What work.py calls, and cuBLAS.
#include "state.h"

extern "C" {

int (*cudasim_hook)(const char* call, const u64* args);

int cudasim_dry(int change) { return dry += change; }
void cudasim_message(const char* text) { snprintf(message, sizeof message, "%s", text); }
int cudasim_owner(u64 address, size_t size) { auto* r = region_of(address, size); return r ? r->device : -2; }

int cudasim_submit(void* stream, u64 work) {
  std::shared_ptr<void> held(nullptr, [work](void*) { if (cudasim_hook) python("forget", work); });
  return submit(stream, [work, held] { return python("run", work); });
}

int cudasim_regions(int owner, u64* bounds, int most) {
  LOCKED;
  int count = 0;
  for (auto& [begin, region] : state().regions)
    if ((region.device == owner || region.device < 0) && count < most)
      bounds[2 * count] = begin, bounds[2 * count++ + 1] = begin + region.size;
  return count;
}

int cudasim_missing(const char* name) {
  fprintf(stderr, "cudasim: %s is not simulated\n", name);
  return fail(cudaErrorNotSupported);
}

// cuBLAS computes nothing: Python does, after torch's own code has run dry.

int cudasim_blas(const char* name) { return dry || !strstr(name, "mm") ? 0 : cudasim_missing(name); }
int cublasCreate_v2(void** handle) { return *handle = malloc(1), unsafe() ? 1 : 0; }
int cublasLtCreate(void** handle) { return cublasCreate_v2(handle); }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  return *found = 1, 0;
}

}  // extern "C"
