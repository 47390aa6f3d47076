// Copies and memsets, which are checked against the allocations that they touch.
#include <algorithm>
#include <cstring>
#include <utility>

#include "allocations.h"
#include "capture.h"
#include "driver.h"
#include "log.h"
#include "peers.h"

namespace guard {
namespace {

cudaError_t refuse_overrun(const char* what, size_t size, size_t room) {
  return refuse(cudaErrorInvalidValue, what, " of ", size, " bytes overruns an allocation with ",
                room, " left");
}

cudaError_t copy(void* destination, const void* source, size_t size, bool is_made) {
  const Location to = locate(destination), from = locate(source);
  if (size_t room = std::min(to.room, from.room); size > room) {
    return refuse_overrun("a copy", size, room);
  }
  if (!size || !is_made || is_muted) return cudaSuccess;
  doubt_read(source);
  std::memmove(to.bytes, from.bytes, size);
  pass_on_write(destination, size);
  return cudaSuccess;
}

cudaError_t fill(void* destination, int value, size_t size, bool is_made) {
  const Location to = locate(destination);
  if (size > to.room) return refuse_overrun("a memset", size, to.room);
  if (!size || !is_made || is_muted) return cudaSuccess;
  if (value == 0 && to.type == cudaMemoryTypeDevice) {
    clear(to.bytes, size);
  } else {
    std::memset(to.bytes, value, size);
  }
  pass_on_write(destination, size);
  return cudaSuccess;
}

// `work(is_made)` checks its ranges either way.
template <typename Function>
cudaError_t in_stream(cudaStream_t stream, const char* call, bool is_empty, Function work) {
  if (const cudaError_t refusal = refuse_if_unusable(stream, call)) return refusal;
  const bool is_node = !is_empty && is_captured(stream);
  if (!is_node && !work_is_late()) return work(!is_muted);
  const cudaError_t error = work(false);
  if (is_muted) return error;
  const Work made = [work] { work(true); };
  if (is_node) {
    add_to_replay(made);
  } else if (!error) {
    enqueue(stream, made);
  }
  return error;
}

// CUDA is done with pageable memory when a copy's call returns. Here, the host waits for that.
void await_if_pageable(cudaStream_t stream, const void* destination, const void* source) {
  const auto to = locate(destination).type, from = locate(source).type;
  const bool is_on_the_host = to != cudaMemoryTypeDevice && from != cudaMemoryTypeDevice;
  const bool is_pageable = to == cudaMemoryTypeUnregistered || from == cudaMemoryTypeUnregistered;
  if (is_pageable || is_on_the_host) await(stream);
}

// A GPU copies such a source aside, and the host goes on.
bool can_be_staged(cudaStream_t stream, const void* destination, const void* source) {
  return work_is_late() && !is_capturing(stream) &&
         locate(destination).type == cudaMemoryTypeDevice &&
         locate(source).type == cudaMemoryTypeUnregistered;
}

// Of the driver's CUmemcpyAttributes, which the headers before CUDA 12.8 lack.
struct BatchAttributes {
  unsigned source_order;
  int hints[4];
  unsigned flags;
};

}  // namespace
}  // namespace guard

using namespace guard;

extern "C" {

// Returns what it was before.
bool guard_mute(bool mute) { return std::exchange(is_muted, mute); }

// This is the simulator's own, so it holds while muted and during a capture.
void guard_clear(void* pointer, size_t size) {
  const Location to = locate(pointer);
  clear(to.bytes, std::min(size, to.room));
}

cudaError_t cudaMemcpy(void* destination, const void* source, size_t size, cudaMemcpyKind) {
  if (const cudaError_t refusal = refuse_if_unusable(nullptr, __func__)) return refusal;
  await(cudaStream_t{});
  return copy(destination, source, size, true);
}

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (can_be_staged(stream, destination, source)) {
    const std::string staged(static_cast<const char*>(source), is_muted ? 0 : size);
    return in_stream(stream, __func__, !size,
                     [=](bool is_made) { return copy(destination, staged.data(), size, is_made); });
  }
  const cudaError_t error = in_stream(stream, __func__, !size, [=](bool is_made) {
    return copy(destination, source, size, is_made);
  });
  await_if_pageable(stream, destination, source);
  return error;
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind, cudaStream_t stream) {
  const cudaError_t error = in_stream(stream, __func__, !width || !height, [=](bool is_made) {
    // The last row reaches furthest, so it is enough to check that one.
    for (size_t row = is_made || !height ? 0 : height - 1; row < height; ++row) {
      if (const auto error =
              copy(static_cast<char*>(to) + row * to_pitch,
                   static_cast<const char*>(from) + row * from_pitch, width, is_made)) {
        return error;
      }
    }
    return cudaSuccess;
  });
  await_if_pageable(stream, to, from);
  return error;
}

// These are named by label, as CUDA 13 dropped the index of the copy that failed.
CUresult copy_batch(void**, void**, size_t*, size_t, void*, size_t*, size_t, size_t*,
                    CUstream) asm("cuMemcpyBatchAsync");
CUresult copy_batch_v2(void**, void**, size_t*, size_t, void*, size_t*, size_t,
                       CUstream) asm("cuMemcpyBatchAsync_v2");

CUresult copy_batch(void** to, void** from, size_t* sizes, size_t count, void* attributes, size_t*,
                    size_t attribute_count, size_t* failed, CUstream stream) {
  if (failed) *failed = SIZE_MAX;
  return driver_call([&] {
    const auto* given = static_cast<const BatchAttributes*>(attributes);
    const auto is_ordered = [](const BatchAttributes& each) { return each.source_order; };
    if (!attribute_count || !std::all_of(given, given + attribute_count, is_ordered)) {
      return refuse(cudaErrorInvalidValue, "a batch of copies with no order of access");
    }
    if (is_legacy(stream)) {
      return refuse(cudaErrorInvalidValue, "a batch of copies on the default stream");
    }
    if (!count || std::count(sizes, sizes + count, 0)) {
      return refuse(cudaErrorInvalidValue, "a batch of no copies, or with a copy of no bytes");
    }
    if (is_capturing(stream)) {  // The capture itself goes on.
      return refuse(cudaErrorStreamCaptureUnsupported, "a batch of copies in a capture");
    }
    for (size_t i = 0; i < count; ++i) {
      if (const auto error = cudaMemcpyAsync(to[i], from[i], sizes[i], cudaMemcpyDefault, stream)) {
        if (failed) *failed = i;
        return error;
      }
    }
    return cudaSuccess;
  });
}

CUresult copy_batch_v2(void** to, void** from, size_t* sizes, size_t count, void* attributes,
                       size_t* firsts, size_t attribute_count, CUstream stream) {
  return copy_batch(to, from, sizes, count, attributes, firsts, attribute_count, nullptr, stream);
}

cudaError_t cudaMemset(void* destination, int value, size_t size) {
  if (const cudaError_t refusal = refuse_if_unusable(nullptr, __func__)) return refusal;
  await(cudaStream_t{});
  return fill(destination, value, size, true);
}

cudaError_t cudaMemsetAsync(void* destination, int value, size_t size, cudaStream_t stream) {
  return in_stream(stream, __func__, !size,
                   [=](bool is_made) { return fill(destination, value, size, is_made); });
}
}
