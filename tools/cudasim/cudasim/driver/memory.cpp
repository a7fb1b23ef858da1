// The runtime's allocations and copies.
#include "state.h"

namespace {

Error allocate(void** pointer, size_t size, int owner) {
  if (Error error = unsafe()) return error;
  LOCKED;
  if (owner >= 0 && state().used[owner] + size > capacity()) return fail(cudaErrorMemoryAllocation);
  *pointer = mmap(nullptr, size + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (size <= 64 << 20 && !always_dry) memset(*pointer, 0xFF, size);  // NaN in every float type
  state().regions[u64(*pointer)] = {size, owner};
  if (owner >= 0) state().used[owner] += size;
  return cudaSuccess;
}

// The addresses are never used again, so a stale pointer shows.
Error release(void* pointer) {
  if (Error error = unsafe(); error || !pointer) return error;
  LOCKED;
  auto found = state().regions.find(u64(pointer));
  if (found == state().regions.end()) return fail(cudaErrorInvalidValue);
  mmap(pointer, found->second.size + 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  if (found->second.device >= 0) state().used[found->second.device] -= found->second.size;
  state().regions.erase(found);
  return cudaSuccess;
}

}  // namespace

extern "C" {

Error cudaMalloc(void** pointer, size_t size) { return allocate(pointer, size, device); }
Error cudaHostAlloc(void** pointer, size_t size, unsigned) { return allocate(pointer, size, -1); }
Error cudaFree(void* pointer) { return release(pointer); }
Error cudaFreeHost(void* pointer) { return release(pointer); }
Error cudaHostGetDevicePointer(void** out, void* pointer, unsigned) { return *out = pointer, cudaSuccess; }

Error cudaMemGetInfo(size_t* free, size_t* total) {
  return *total = capacity(), *free = capacity() - state().used[device], cudaSuccess;
}

Error cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  auto* region = region_of(u64(pointer));
  *out = {};
  out->type = !region ? cudaMemoryTypeUnregistered : region->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  out->device = region ? std::max(region->device, 0) : -2;
  out->devicePointer = out->hostPointer = region ? (void*)pointer : nullptr;
  return cudaSuccess;
}

Error cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  if (always_dry && kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
  return submit(stream, [=] { return memmove(to, from, size), cudaSuccess; });
}

Error cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

Error cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return submit(stream, [=] { return memset(to, value, size), cudaSuccess; });
}

Error cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  Error error = unsafe();
  return error ? error : cudaMemcpyAsync(to, from, size, kind, nullptr);
}

Error cudaMemset(void* to, int value, size_t size) { return cudaMemsetAsync(to, value, size, nullptr); }

}  // extern "C"
