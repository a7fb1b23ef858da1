// Stands where the CUDA runtime, the driver and cuBLAS would. Device memory is host memory, and work is done when it is
// submitted, unless its stream is capturing. Kernels go to Python; all else stays here, so it never needs the GIL.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

using u64 = uint64_t;
using Error = cudaError_t;
using Node = std::function<Error()>;
using Graph = std::vector<Node>;

extern "C" int (*cudasim_hook)(const char* call, const u64* args);

namespace cudasim {

struct Stream;
struct Capture {
  u64 id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  Graph* graph;
  std::vector<Stream*> streams;  // the first began it
  bool invalid = false;
};
struct Stream {
  int device, priority = 0;
  Capture* capture = nullptr;
  u64 work = 0, joined = 0;
};
struct Event {
  double time = 0;
  u64 capture = 0, work = 0;
  Stream* stream = nullptr;
};
struct Region {
  size_t size;
  int device;  // -1 for pinned host memory
};
struct Module {
  std::string image;
  int device;
};
struct State {
  std::recursive_mutex lock;
  std::map<u64, Region> regions;
  std::map<u64, Capture*> captures;
  std::map<const void*, std::pair<const void*, const char*>> kernels;  // the fat binary and the name
  Stream legacy[8] = {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}};
  size_t used[8] = {};
  bool active[8] = {};
  u64 next_capture = 1;
};
inline State& state() {
  static auto* state = new State;
  return *state;
}
#define LOCKED std::lock_guard<std::recursive_mutex> guard(state().lock)

inline const bool always_dry = getenv("CUDASIM_DRY");
inline thread_local int device, dry = always_dry;  // While `dry`, work is checked and dropped.
inline thread_local bool has_context;
inline thread_local Error last_error;
inline thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
inline thread_local char message[4096];

// `python -m cudasim` sets these variables.
inline long setting(const char* name) { return getenv(name) ? atol(getenv(name)) : 0; }
inline int devices() { return setting("CUDASIM_DEVICES"); }
inline size_t capacity() { return setting("CUDASIM_MEGABYTES") << 20; }

// Pairs of a cudaDeviceAttr and its value, such as "10:32,16:4". The others are 0.
inline int attribute(int which) {
  static const auto values = [] {
    std::map<int, int> found;
    const char* text = getenv("CUDASIM_ATTRIBUTES");
    for (int key, value, size; text && sscanf(text, "%d:%d%n", &key, &value, &size) == 2; text += size + !!text[size])
      found[key] = value;
    return found;
  }();
  return values.count(which) ? values.at(which) : 0;
}

inline int capability() {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor);
}

inline Error fail(int error) { return error ? last_error = Error(error) : cudaSuccess; }
inline void bind() { has_context = state().active[device] = true; }
inline Stream* stream_of(void* handle) { return u64(handle) < 3 ? &state().legacy[device] : (Stream*)handle; }
inline double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

template <class... Args>
inline Error python(const char* call, Args... args) {
  const u64 words[] = {sizeof...(args), u64(args)...};
  return fail(cudasim_hook ? cudasim_hook(call, words) : cudaErrorInitializationError);
}

inline Error invalidate(Capture* capture, Error error = cudaErrorStreamCaptureUnsupported) {
  return capture->invalid = true, fail(error);
}

// What the programming guide calls a potentially unsafe call.
inline Error unsafe() {
  LOCKED;
  bind();
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (auto& [id, c] : state().captures) {
    bool own = c->thread == std::this_thread::get_id() && c->mode != cudaStreamCaptureModeRelaxed;
    if (own || (c->mode == cudaStreamCaptureModeGlobal && thread_mode == c->mode)) return invalidate(c);
  }
  return cudaSuccess;
}

inline Error submit(void* handle, Node node) {
  {
    LOCKED;
    bind();
    if (Stream* s = stream_of(handle); s->capture) {
      if (s->capture->invalid) return fail(cudaErrorStreamCaptureInvalidated);
      if (!dry) s->work++, s->capture->graph->push_back(std::move(node));
      return cudaSuccess;
    }
  }
  return dry ? cudaSuccess : node();
}

inline const Region* region_of(u64 address, size_t size = 1) {
  LOCKED;
  auto next = state().regions.upper_bound(address);
  if (next == state().regions.begin()) return nullptr;
  return --next, address + size <= next->first + next->second.size ? &next->second : nullptr;
}

// The runtime and the driver give this attribute the same number.
template <class Config>
bool is_dependent(const Config& config) {
  for (unsigned i = 0; i < config.numAttrs; i++)
    if (int(config.attrs[i].id) == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      return *(const int*)((const char*)&config.attrs[i] + sizeof(u64));  // the value follows the padded id
  return false;
}

}  // namespace cudasim

using namespace cudasim;

extern "C" int cudasim_missing(const char* name);
