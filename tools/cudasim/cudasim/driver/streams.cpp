// The runtime's streams, events and graphs, with the programming guide's rules on capture.
#include "state.h"

namespace {

Capture* capture_of(Event* event) {
  auto found = state().captures.find(event->capture);
  return found == state().captures.end() ? nullptr : found->second;
}

Error wait_for(Event* event) {
  LOCKED;
  if (!event->capture) return unsafe();
  return capture_of(event) ? invalidate(capture_of(event), cudaErrorCapturedEvent) : fail(cudaErrorInvalidValue);
}

}  // namespace

extern "C" {

Error cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int priority) {
  return bind(), *out = (cudaStream_t) new Stream{device, priority}, cudaSuccess;
}

Error cudaStreamCreateWithFlags(cudaStream_t* out, unsigned) { return cudaStreamCreateWithPriority(out, 0, 0); }
Error cudaStreamCreate(cudaStream_t* out) { return cudaStreamCreateWithFlags(out, 0); }
Error cudaStreamGetPriority(cudaStream_t stream, int* out) { return *out = stream_of(stream)->priority, cudaSuccess; }
Error cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
Error cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

Error cudaStreamSynchronize(cudaStream_t stream) {
  LOCKED;
  return stream_of(stream)->capture ? invalidate(stream_of(stream)->capture) : unsafe();
}

Error cudaDeviceSynchronize() {
  LOCKED;
  for (auto& [id, capture] : state().captures)
    if (capture->streams[0]->device == device) return invalidate(capture);
  return bind(), cudaSuccess;
}

Error cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) { return bind(), *out = (cudaEvent_t) new Event, cudaSuccess; }
Error cudaEventCreate(cudaEvent_t* out) { return cudaEventCreateWithFlags(out, 0); }
Error cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
Error cudaEventQuery(cudaEvent_t event) { return wait_for((Event*)event); }
Error cudaEventSynchronize(cudaEvent_t event) { return wait_for((Event*)event); }
Error cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return cudaEventRecordWithFlags(event, stream, 0); }

Error cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream, unsigned external) {
  auto* event = (Event*)handle;
  if (Stream* s = stream_of(stream); s->capture && !external) return *event = {0, s->capture->id, s->work, s}, cudaSuccess;
  return submit(stream, [=] { return *event = {now()}, cudaSuccess; });
}

Error cudaEventElapsedTime(float* ms, cudaEvent_t from, cudaEvent_t to) {
  return *ms = 1e3 * (((Event*)to)->time - ((Event*)from)->time), cudaSuccess;
}

Error cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned external) {
  LOCKED;
  auto* event = (Event*)handle;
  Stream* s = stream_of(stream);
  Capture* capture = capture_of(event);
  if (!capture) return s->capture && event->time && !external ? invalidate(s->capture, cudaErrorStreamCaptureIsolation) : cudaSuccess;
  if (s->capture && s->capture != capture) return invalidate(s->capture, cudaErrorStreamCaptureMerge);
  if (!s->capture) s->capture = capture, s->joined = s->work, capture->streams.push_back(s);
  return event->stream->joined = event->work, cudaSuccess;
}

// Graphs.

Error cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { return std::swap(*mode, thread_mode), cudaSuccess; }

Error cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  LOCKED;
  Stream* s = stream_of(stream);
  if (u64(stream) < 2) return fail(cudaErrorStreamCaptureUnsupported);
  if (s->capture) return fail(cudaErrorIllegalState);
  s->capture = new Capture{state().next_capture++, mode, std::this_thread::get_id(), new Graph, {s}};
  return state().captures[s->capture->id] = s->capture, cudaSuccess;
}

Error cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  LOCKED;
  Capture* c = stream_of(stream)->capture;
  *graph = nullptr;
  if (!c) return fail(cudaErrorIllegalState);
  if (c->streams[0] != stream_of(stream)) return fail(cudaErrorStreamCaptureUnmatched);
  if (c->mode != cudaStreamCaptureModeRelaxed && c->thread != std::this_thread::get_id())
    return fail(cudaErrorStreamCaptureWrongThread);
  Error error = c->invalid ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
  for (Stream* s : c->streams) {
    if (!error && s != c->streams[0] && s->work != s->joined) error = cudaErrorStreamCaptureUnjoined;
    s->capture = nullptr;
  }
  state().captures.erase(c->id);
  if (!error) *graph = (cudaGraph_t)c->graph;
  return fail(error);
}

Error cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

Error cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                               cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* count) {
  LOCKED;
  Capture* c = stream_of(stream)->capture;
  *status = !c ? cudaStreamCaptureStatusNone : c->invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (c && id) *id = c->id;
  if (c && graph) *graph = (cudaGraph_t)c->graph;
  if (count) *count = 0;
  return cudaSuccess;
}

Error cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) { return *count = ((Graph*)graph)->size(), cudaSuccess; }
Error cudaGraphDestroy(cudaGraph_t graph) { return delete (Graph*)graph, cudaSuccess; }

Error cudaGraphExecDestroy(cudaGraphExec_t graph) {
  if (Error error = unsafe()) return error;
  return delete (Graph*)graph, cudaSuccess;
}

Error cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long) {
  return *out = (cudaGraphExec_t) new Graph(*(Graph*)graph), cudaSuccess;
}

Error cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  if (Capture* capture = stream_of(stream)->capture) return invalidate(capture);
  for (Node& node : *(Graph*)graph)
    if (Error error = node()) return error;
  return cudaSuccess;
}

}  // extern "C"
