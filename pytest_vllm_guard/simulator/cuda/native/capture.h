// Stream capture: what a capturing stream records, and what CUDA refuses meanwhile.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels.h"

namespace guard {

// While a thread is muted, its copies and launches are checked, and the CPU does their work.
inline thread_local bool is_muted = false;

bool is_capturing(cudaStream_t stream);

// Fails work that this stream cannot take now. Each call that takes a stream asks this first.
cudaError_t refuse_if_unusable(cudaStream_t stream, const char* call);

// For a failure that also fails the capture, if this stream is in one. Returns the error.
cudaError_t spoil_capture_of(cudaStream_t stream, cudaError_t error);

// Fails the timing of an event that was last recorded in a capture.
cudaError_t refuse_if_untimed(cudaEvent_t event);

// Fails a call that a replay would leave out, unless this thread may make it during a capture.
cudaError_t refuse_if_unsafe(const char* call);

// Adds a node to the graph if the stream is capturing, and then the work must not be done.
// A copy or a memset has no kernel.
bool is_captured(cudaStream_t stream, Kernel* kernel = nullptr);

// Has each replay of the present capture do this, if graphs are replayed.
void add_to_replay(Work work);
void add_node(Node node);

// The stream on which the present capture began, if there is one.
cudaStream_t capturing_stream();

}  // namespace guard
