// A replay counts a graph's launches, and does their work in the order of their capture.
#include "capture.h"

#include <algorithm>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "allowance.h"
#include "log.h"
#include "profile.h"

namespace guard {
namespace {

struct Graph {
  std::vector<Kernel*> nodes;
  std::vector<Node> work;
};

// For each stream, the last of its nodes that has been waited for.
using Clock = std::map<cudaStream_t, size_t>;

struct Capture {
  cudaStream_t origin = nullptr;
  unsigned long long id = 0;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread = {};
  Graph* graph = nullptr;
  bool is_spoiled = false;
  std::map<cudaStream_t, Clock> streams = {};
  std::map<cudaEvent_t, Clock> events = {};
};

Capture& capture() {
  static auto* state = new Capture;
  return *state;
}

enum class Place { kStream, kCapture };

// Where each event was last recorded.
std::map<cudaEvent_t, Place>& recorded_in() {
  static auto* known = new std::map<cudaEvent_t, Place>;
  return *known;
}

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

bool is_own_capture() { return capture().thread == std::this_thread::get_id(); }

bool would_wait_for_capture(cudaStream_t stream) {
  const auto blocks = [](const auto& each) { return is_blocking(each.first); };
  return is_legacy(stream) &&
         std::any_of(capture().streams.begin(), capture().streams.end(), blocks);
}

template <typename... Parts>
cudaError_t spoil(cudaError_t error, const Parts&... call) {
  capture().is_spoiled = true;
  return refuse(error, call..., " while a graph is being captured");
}

cudaError_t refuse_if_capturing(cudaStream_t stream, const char* call) {
  auto held = lock();
  return is_capturing(stream) ? spoil(cudaErrorStreamCaptureUnsupported, call)
                              : refuse_if_unusable(stream, call);
}

cudaError_t refuse_to_wait(cudaStream_t stream, const char* call) {
  if (const cudaError_t refusal = refuse_if_capturing(stream, call)) return refusal;
  return refuse_if_unsafe(call);
}

// An event of a capture that has ended or failed is of no use until it is recorded again.
cudaError_t refuse_if_stale(cudaEvent_t event, const char* call) {
  const auto found = recorded_in().find(event);
  if (found == recorded_in().end() || found->second == Place::kStream) return cudaSuccess;
  if (!capture().events.count(event)) {
    return refuse(cudaErrorInvalidValue, call, " for an event of a capture that has ended");
  }
  return capture().is_spoiled ? fail(cudaErrorInvalidValue) : cudaSuccess;
}

cudaError_t refuse_if_external(cudaStream_t stream, bool is_external, const char* call) {
  if (!is_external || is_capturing(stream)) return cudaSuccess;
  return refuse(cudaErrorIllegalState, call, " for an external event, outside a capture");
}

cudaError_t refuse_to_wait(cudaEvent_t event, const char* call) {
  auto held = lock();
  if (const cudaError_t refusal = refuse_if_stale(event, call)) return refusal;
  if (capture().events.count(event)) return spoil(cudaErrorCapturedEvent, call);
  return refuse_if_unsafe(call);
}

template <typename Awaited>
cudaError_t synchronise(Awaited awaited, const char* call) {
  if (const cudaError_t refusal = refuse_to_wait(awaited, call)) return refusal;
  await(awaited);
  return cudaSuccess;
}

template <typename Awaited>
cudaError_t query(Awaited awaited, const char* call) {
  if (const cudaError_t refusal = refuse_to_wait(awaited, call)) return refusal;
  return poll(awaited) ? cudaSuccess : cudaErrorNotReady;
}

void forget(cudaEvent_t event) {
  forget_record(event);
  capture().events.erase(event);
  recorded_in().erase(event);
}

size_t cost_of(const Graph& graph) {
  return rates().graph + graph.nodes.size() * rates().graph_node;
}

}  // namespace

bool is_capturing(cudaStream_t stream) {
  auto held = lock();
  return capture().streams.count(stream);
}

cudaError_t refuse_if_unusable(cudaStream_t stream, const char* call) {
  auto held = lock();
  if (would_wait_for_capture(stream)) {
    return spoil(cudaErrorStreamCaptureImplicit, call, " on the default stream");
  }
  // The log has the cause already.
  return is_capturing(stream) && capture().is_spoiled ? fail(cudaErrorStreamCaptureInvalidated)
                                                      : cudaSuccess;
}

cudaError_t spoil_capture_of(cudaStream_t stream, cudaError_t error) {
  auto held = lock();
  if (is_capturing(stream)) capture().is_spoiled = true;
  return error;
}

cudaError_t refuse_if_untimed(cudaEvent_t event) {
  auto held = lock();
  if (const cudaError_t refusal = refuse_if_stale(event, "cudaEventElapsedTime")) return refusal;
  if (!capture().events.count(event)) return cudaSuccess;
  return refuse(cudaErrorCapturedEvent, "cudaEventElapsedTime for an event of a capture");
}

cudaError_t refuse_if_unsafe(const char* call) {
  auto held = lock();
  if (!capture().origin || thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  const bool is_forbidden = is_own_capture() ? capture().mode != cudaStreamCaptureModeRelaxed
                                             : capture().mode == cudaStreamCaptureModeGlobal &&
                                                   thread_mode == cudaStreamCaptureModeGlobal;
  if (!is_forbidden) return cudaSuccess;
  return spoil(cudaErrorStreamCaptureUnsupported, call,
               is_own_capture() ? "" : " in another thread");
}

bool is_captured(cudaStream_t stream, Kernel* kernel) {
  auto held = lock();
  const auto found = capture().streams.find(stream);
  if (found == capture().streams.end()) return false;
  capture().graph->nodes.push_back(kernel);
  found->second[stream] = capture().graph->nodes.size();
  return true;
}

void add_to_replay(Work work) {
  add_node([work = std::move(work)] { return work; });
}

void add_node(Node node) {
  auto held = lock();
  if (node && policy().replays_graphs) capture().graph->work.push_back(std::move(node));
}

cudaStream_t capturing_stream() { return capture().origin; }

}  // namespace guard

using namespace guard;

extern "C" {

bool guard_is_capturing() { return capturing_stream(); }

cudaError_t cudaDeviceSynchronize() {
  if (const cudaError_t refusal = refuse_if_capturing(capturing_stream(), __func__)) return refusal;
  await_device();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronise(stream, __func__); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return query(stream, __func__); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return query(event, __func__); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return synchronise(event, __func__); }

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  auto held = lock();
  forget(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  auto held = lock();
  const bool is_external = flags & cudaEventRecordExternal;
  if (const cudaError_t refusal = refuse_if_unusable(stream, "cudaEventRecord")) return refusal;
  if (const cudaError_t refusal = refuse_if_external(stream, is_external, __func__)) return refusal;
  if (is_external) {  // It is a node of the graph, and the capture's own record of it stays.
    is_captured(stream);
    if (!capture().events.count(event)) forget(event);
  } else if (is_capturing(stream)) {
    recorded_in()[event] = Place::kCapture;
    capture().events[event] = capture().streams[stream];
  } else {
    forget(event);
    recorded_in()[event] = Place::kStream;
    record(event, stream);
  }
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

// Waiting for a captured event is how another stream joins the capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  auto held = lock();
  const bool is_external = flags & cudaEventWaitExternal;
  if (const cudaError_t refusal = refuse_if_unusable(stream, __func__)) return refusal;
  if (const cudaError_t refusal = refuse_if_external(stream, is_external, __func__)) return refusal;
  if (const cudaError_t refusal = refuse_if_stale(event, __func__)) {
    return spoil_capture_of(stream, refusal);
  }
  if (const auto found = capture().events.find(event); found != capture().events.end()) {
    if (is_legacy(stream)) {
      return spoil(cudaErrorStreamCaptureImplicit, __func__, " on the default stream");
    }
    Clock& clock = capture().streams[stream];
    for (const auto& [other, node] : found->second) clock[other] = std::max(clock[other], node);
  } else if (is_external) {
    is_captured(stream);
  } else if (is_capturing(stream) && recorded_in().count(event)) {
    return spoil(cudaErrorStreamCaptureIsolation, "a wait for work outside the graph");
  } else {
    order_after(event, stream);
  }
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  auto held = lock();
  if (is_capturing(stream)) return refuse(cudaErrorIllegalState, "a second capture of one stream");
  if (!policy().captures_graphs || capture().origin) {
    return static_cast<cudaError_t>(guard_unmodelled(
        capture().origin ? "two captures at once" : "cudaStreamBeginCapture outside a rehearsal"));
  }
  if (is_legacy(stream)) {
    return refuse(cudaErrorStreamCaptureUnsupported, "a capture of the default stream");
  }
  capture() = {stream, capture().id + 1, mode, std::this_thread::get_id(), new Graph};
  capture().streams[stream];
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  auto held = lock();
  *graph = nullptr;
  if (!is_capturing(stream)) {
    return refuse(cudaErrorIllegalState, "the end of a capture that this stream did not begin");
  }
  if (stream != capture().origin) {
    return spoil(cudaErrorStreamCaptureUnmatched, __func__, " on a stream that only joined");
  }
  Capture ended = std::exchange(capture(), {nullptr, capture().id});
  if (ended.mode != cudaStreamCaptureModeRelaxed && ended.thread != std::this_thread::get_id()) {
    return refuse(cudaErrorStreamCaptureWrongThread, "the end of another thread's capture");
  }
  if (ended.is_spoiled) return fail(cudaErrorStreamCaptureInvalidated);
  for (auto& [other, clock] : ended.streams) {
    if (ended.streams[stream][other] < clock[other]) {
      return refuse(cudaErrorStreamCaptureUnjoined, "a graph with another stream's work unjoined");
    }
  }
  *graph = reinterpret_cast<cudaGraph_t>(ended.graph);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  auto held = lock();
  if (would_wait_for_capture(stream)) return fail(cudaErrorStreamCaptureImplicit);
  *status = !is_capturing(stream)  ? cudaStreamCaptureStatusNone
            : capture().is_spoiled ? cudaStreamCaptureStatusInvalidated
                                   : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

// These are named by label, as their later parameters differ between CUDA releases.
cudaError_t capture_info(cudaStream_t, cudaStreamCaptureStatus*, unsigned long long*,
                         cudaGraph_t*) asm("cudaStreamGetCaptureInfo");
cudaError_t capture_info_v2(cudaStream_t, cudaStreamCaptureStatus*, unsigned long long*,
                            cudaGraph_t*) asm("cudaStreamGetCaptureInfo_v2");

cudaError_t capture_info(cudaStream_t stream, cudaStreamCaptureStatus* status,
                         unsigned long long* id, cudaGraph_t* graph) {
  auto held = lock();
  if (capture().streams.count(stream)) {
    if (id) *id = capture().id;
    if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture().graph);
  }
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t capture_info_v2(cudaStream_t stream, cudaStreamCaptureStatus* status,
                            unsigned long long* id, cudaGraph_t* graph) {
  return capture_info(stream, status, id, graph);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  if (nodes) return static_cast<cudaError_t>(guard_unmodelled("the handles of a graph's nodes"));
  *count = reinterpret_cast<Graph*>(graph)->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  if (const cudaError_t refusal = refuse_if_unsafe(__func__)) return refusal;
  const Graph& nodes = *reinterpret_cast<Graph*>(graph);
  if (!allow_for(cost_of(nodes))) return fail(cudaErrorMemoryAllocation);
  *executable = reinterpret_cast<cudaGraphExec_t>(new Graph(nodes));
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  if (const cudaError_t refusal = refuse_if_capturing(stream, __func__)) return refusal;
  const Graph& graph = *reinterpret_cast<Graph*>(executable);
  for (Kernel* kernel : graph.nodes) {
    if (kernel) count_launch(*kernel);
  }
  for (const Node& node : graph.work) enqueue(stream, node());
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete reinterpret_cast<Graph*>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  if (const cudaError_t refusal = refuse_if_unsafe(__func__)) return refusal;
  give_back(cost_of(*reinterpret_cast<Graph*>(executable)));
  return cudaGraphDestroy(reinterpret_cast<cudaGraph_t>(executable));
}
}
