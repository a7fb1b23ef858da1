// The runtime's devices and errors.
#include "state.h"

extern "C" {

Error cudaGetDeviceCount(int* count) { return *count = devices(), cudaSuccess; }
Error cudaGetDevice(int* out) { return *out = device, cudaSuccess; }
Error cudaSetDevice(int to) { return to < devices() ? device = to, bind(), cudaSuccess : fail(cudaErrorInvalidDevice); }
Error cudaDriverGetVersion(int* version) { return *version = setting("CUDASIM_DRIVER"), cudaSuccess; }
Error cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
Error cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return *value = attribute(which), cudaSuccess; }
Error cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }
Error cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -5, cudaSuccess; }
Error cudaPeekAtLastError() { return last_error; }
Error cudaGetLastError() { Error error = last_error; return last_error = cudaSuccess, error; }
const char* cudaGetErrorName(Error error) { return cudaGetErrorString(error); }

const char* cudaGetErrorString(Error error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorDeviceUninitialized: return "invalid device context";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorNotSupported: return "operation not supported";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    case cudaErrorStreamCaptureUnjoined: return "capturing stream has unjoined work";
    case cudaErrorStreamCaptureIsolation: return "dependency created on uncaptured work in another stream";
    case cudaErrorCapturedEvent: return "operation not permitted on an event last recorded in a capturing stream";
    case cudaErrorLaunchFailure: return message;
    default: return snprintf(message, sizeof message, "CUDA error %d", error), message;
  }
}

Error cudaGetDeviceProperties(cudaDeviceProp* p, int index) {
  *p = {};
  snprintf(p->name, sizeof p->name, "Simulated sm_%d", capability());
  p->totalGlobalMem = capacity();
  p->pciBusID = p->uuid.bytes[0] = index;
  p->major = attribute(cudaDevAttrComputeCapabilityMajor);
  p->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  p->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  p->warpSize = attribute(cudaDevAttrWarpSize);
  p->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  p->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  p->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  p->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  p->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  p->unifiedAddressing = attribute(cudaDevAttrUnifiedAddressing);
  p->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  for (int axis = 0; axis < 3; axis++) {
    p->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    p->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

}  // extern "C"
