// Picks the kernels for a call's types and launches them.
#include <cuda_runtime.h>

#include <algorithm>

#include "decode.cuh"

namespace granite_swa {
namespace {

Divisor tiles_each(const Params& p) { return (p.q_len * p.group + p.rows - 1) / p.rows; }

// Whether the code that this device runs has the wait. A build for sm_80 alone lacks it on later GPUs too.
bool kernels_wait() {
  thread_local int asked = -1;
  thread_local cudaFuncAttributes attributes = {};
  int device = 0;
  if (cudaGetDevice(&device) == cudaSuccess && device != asked) {
    asked = cudaFuncGetAttributes(&attributes, combine<__half>) == cudaSuccess ? device : -1;
  }
  return asked == device && attributes.ptxVersion >= 90;
}

void launch(void (*kernel)(Params), dim3 blocks, int threads, size_t shared, cudaStream_t stream, const Params& p) {
  cudaLaunchAttribute early = {};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization, early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {blocks, dim3(threads), shared, stream, &early, p.dependent && kernels_wait()};
  cudaLaunchKernelEx(&config, kernel, p);
}

template <class T, class C, int kDim>
void launch_for_dim(Params p, cudaStream_t stream) {
  constexpr int kShared = sizeof(Shared<C, kDim>);
  if (p.tiles > 0) {
    p.tiles_each = tiles_each(p);
    if (p.splits > 1) p.queries = (p.cu_q.data ? 1 : int(p.batch)) * p.heads * p.group * p.q_len;
    cudaFuncSetAttribute(decode<T, C, kDim>, cudaFuncAttributeMaxDynamicSharedMemorySize, kShared);
    const int warps = std::max(p.rows / 16, kMinWarps);
    launch(decode<T, C, kDim>, dim3(p.tiles * p.heads, p.splits), 32 * warps, kShared, stream, p);
  }
  if (p.partials && p.pieces) {
    launch(combine<T>, dim3(p.tiles * p.heads, std::min<int>(p.group, p.rows)), 32 * kCombineWarps / 2, 0, stream, p);
  } else if (p.partials) {
    launch(combine<T>, p.queries, 32 * std::min((p.splits + 3) / 4, kCombineWarps), 0, stream, p);
  }
  if (p.append_tiles > 0) {  // the new tokens stand in for the queries
    p.q_len = p.new_len, p.group = 1, p.rows = kAppendTokens, p.tiles = p.append_tiles, p.tiles_each = tiles_each(p);
    launch(append_apart<T, C>, p.tiles * p.heads, 16 * kAppendTokens, 0, stream, p);
  }
}

template <class T, class C>
void launch_for_cache(const Params& p, cudaStream_t stream) {
  std::max(p.dim, p.v_dim) <= 64 ? launch_for_dim<T, C, 64>(p, stream) : launch_for_dim<T, C, kMaxDim>(p, stream);
}

template <class T>
void launch_for_type(const Params& p, cudaStream_t stream) {
  p.fp8 ? launch_for_cache<T, Fp8>(p, stream) : launch_for_cache<T, T>(p, stream);
}

// This module has a runtime of its own, so the last error is never another library's.
const char* last_error() {
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace

const char* launch_decode(const Params& p, int device, void* handle) {
  const auto stream = static_cast<cudaStream_t>(handle);
  if (cudaSetDevice(device) == cudaSuccess) {
    p.type == Type::kF16 ? launch_for_type<__half>(p, stream) : launch_for_type<__nv_bfloat16>(p, stream);
  }
  return last_error();
}

const char* check_device() {
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, combine<__half>);
  return last_error();
}

}  // namespace granite_swa
