// When a stream's work is done: at once, or by a seed, as late as CUDA allows.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

namespace guard {

using Work = std::function<void()>;

inline bool is_legacy(cudaStream_t stream) { return !stream || stream == cudaStreamLegacy; }

// The legacy stream and such a stream wait for each other.
void note_blocking(cudaStream_t stream);
bool is_blocking(cudaStream_t stream);

// Whether work that is enqueued now may be done after its call has returned.
bool work_is_late();

// The work may be empty. None of these may be called with the lock held, as work waits for
// Python's.
void enqueue(cudaStream_t stream, Work work);
void await(cudaStream_t stream);
void await(cudaEvent_t event);
void await_device();

// The answer is no for as long as that cannot hang a caller who spins.
bool poll(cudaStream_t stream);
bool poll(cudaEvent_t event);

void record(cudaEvent_t event, cudaStream_t stream);
void order_after(cudaEvent_t event, cudaStream_t stream);
void forget_record(cudaEvent_t event);

}  // namespace guard
