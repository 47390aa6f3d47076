// The device, its context, and the handles of streams and events. Several devices can be chosen,
// and share one memory.
#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <optional>

#include "callers.h"
#include "capture.h"
#include "driver.h"
#include "log.h"
#include "profile.h"

namespace guard {
namespace {

std::optional<int> attribute(int which) {
  const Profile& gpu = profile();
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor:
      return gpu.major;
    case cudaDevAttrComputeCapabilityMinor:
      return gpu.minor;
    case cudaDevAttrMultiProcessorCount:
      return gpu.multiprocessors;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return gpu.shared_memory;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return gpu.shared_memory_per_block();
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return kDefaultSharedMemory;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return gpu.threads;
    case cudaDevAttrMaxThreadsPerBlock:
      return kMaxThreadsPerBlock;
    case cudaDevAttrMaxGridDimX:
      return kMaxGridWidth;
    case cudaDevAttrWarpSize:
      return kWarpSize;
    case cudaDevAttrIntegrated:
      return gpu.integrated;
    case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrUnifiedAddressing:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return 1;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID:
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
    case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID:
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED:
      return 0;
    case cudaDevAttrClusterLaunch:
      return gpu.major >= 9;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
      return kRegisters;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      return kMaxGridHeight;
    case cudaDevAttrMaxBlocksPerMultiprocessor:
      return gpu.blocks;
    case cudaDevAttrReservedSharedMemoryPerBlock:
      return gpu.reserved_shared_memory();
    // These are an H100's, for every class. Only heuristics of speed ask for them.
    case cudaDevAttrClockRate:
      return 1980000;
    case cudaDevAttrMemoryClockRate:
      return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth:
      return 5120;
    case cudaDevAttrL2CacheSize:
      return kL2CacheBytes;
    default:
      return std::nullopt;
  }
}

template <typename Handle>
cudaError_t new_handle(Handle* handle) {
  static std::atomic<uintptr_t> next = 0x100;  // Small numbers name the default streams.
  *handle = reinterpret_cast<Handle>(next++);
  return cudaSuccess;
}

template <typename Value, typename Given>
cudaError_t answer(Value* result, Given value) {
  if (result) *result = value;
  return cudaSuccess;
}

// The stubs of unmodelled calls are weak symbols.
bool is_modelled(const void* function) {
  Dl_info found;
  void* symbol = nullptr;
  return function && dladdr1(function, &found, &symbol, RTLD_DL_SYMENT) && symbol &&
         ELF64_ST_BIND(static_cast<const Elf64_Sym*>(symbol)->st_info) != STB_WEAK;
}

CUresult as_driver(cudaError_t error) { return static_cast<CUresult>(error); }

}  // namespace
}  // namespace guard

using namespace guard;

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, device_count()); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
cudaError_t cudaSetDevice(int device) {
  return is_device(device) ? answer(&current_device, device) : fail(cudaErrorInvalidDevice);
}
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, kDriverVersion); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  if (auto known = attribute(which)) return answer(value, *known);
  return static_cast<cudaError_t>(guard_unmodelled(join(" ", "device attribute", which).c_str()));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  answer(least, 0);
  return answer(greatest, -5);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  new_handle(stream);
  if (!(flags & cudaStreamNonBlocking)) note_blocking(*stream);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }

cudaError_t cudaEventCreate(cudaEvent_t* event) { return new_handle(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return new_handle(event); }

// Autotuners see a tie, and one so long that they need no repetition. An unmeasured time is
// NaN, which can be printed but satisfies no assertion. Its payload tells it from a kernel's.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (const cudaError_t refusal = refuse_if_untimed(start)) return refusal;
  if (const cudaError_t refusal = refuse_if_untimed(end)) return refusal;
  if (policy().has_unmeasured_timers) {
    report_problem("unmeasured\ttime");
    return answer(milliseconds, __builtin_nanf("0x2a5a5a"));
  }
  if (!policy().has_tied_timers) return static_cast<cudaError_t>(guard_unmodelled(__func__));
  return answer(milliseconds, 1000);
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 1); }

// These are named by label, as their declarations differ between CUDA releases.
cudaError_t entry_point(const char*, void**, unsigned long long,
                        int*) asm("cudaGetDriverEntryPoint");
cudaError_t entry_point_by_version(const char*, void**, unsigned, unsigned long long,
                                   int*) asm("cudaGetDriverEntryPointByVersion");

cudaError_t entry_point_by_version(const char* name, void** function, unsigned version,
                                   unsigned long long, int* result) {
  // The headers rename many calls, and the stand-in has those under their new names.
  const bool is_older = version < 13000 && !std::strcmp(name, "cuMemcpyBatchAsync");
  *function = dlsym(RTLD_DEFAULT, join("", name, "_v2").c_str());
  if (is_older || !is_modelled(*function)) *function = dlsym(RTLD_DEFAULT, name);
  return answer(result,
                *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
}

cudaError_t entry_point(const char* name, void** function, unsigned long long flags, int* result) {
  return entry_point_by_version(name, function, kDriverVersion, flags, result);
}

// NVIDIA's Python bindings look up every call in this way, and most are then stubs.
CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult* result) {
  return as_driver(
      entry_point_by_version(name, function, version, 0, reinterpret_cast<int*>(result)));
}

// NVRTC asks for this private table, and compiles without it. A static runtime cannot do without.
CUresult cuGetExportTable(const void**, const CUuuid*) {
  const bool is_optional = lies_in("libnvrtc", __builtin_return_address(0));
  return is_optional ? CUDA_ERROR_NOT_SUPPORTED : driver_gap(__func__);
}

CUresult cuDeviceGetCount(int* count) { return as_driver(cudaGetDeviceCount(count)); }

CUresult cuDeviceGet(CUdevice* device, int index) {
  return is_device(index) ? as_driver(answer(device, index)) : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
  return as_driver(answer(bytes, profile().memory));
}

CUresult cuDriverGetVersion(int* version) { return as_driver(cudaDriverGetVersion(version)); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return driver_call(
      [&] { return cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(which), device); });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return as_driver(answer(context, reinterpret_cast<CUcontext>(1)));
}

CUresult cuCtxPopCurrent(CUcontext* context) { return cuCtxGetCurrent(context); }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }

CUresult cuCtxSynchronize() { return driver_call(cudaDeviceSynchronize); }

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::snprintf(name, size, "%s", profile().name);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) { return as_driver(cudaGetDevice(device)); }
CUresult cuCtxGetFlags(unsigned* flags) { return as_driver(answer(flags, 0)); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  answer(flags, 0);
  return as_driver(answer(active, 1));
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  return as_driver(answer(name, cudaGetErrorName(static_cast<cudaError_t>(error))));
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  return as_driver(answer(text, cudaGetErrorString(static_cast<cudaError_t>(error))));
}
}
