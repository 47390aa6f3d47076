// A stand-in for libnvidia-ml, through which vLLM and torch detect the platform. For any other
// function, NVML's Python binding raises its own "function not found" error.
#include <cstdio>

#include "profile.h"

namespace {

enum Status { kSuccess = 0, kInvalidArgument = 2, kNotSupported = 3 };

struct MemoryInfo {
  unsigned long long total, free, used;
};

}  // namespace

extern "C" {

const char* nvmlErrorString(Status) { return "an error from the simulated GPU"; }

Status nvmlDeviceGetCount_v2(unsigned* count) {
  *count = guard::device_count();
  return kSuccess;
}

Status nvmlDeviceGetHandleByIndex_v2(unsigned index, const void** device) {
  *device = &guard::profile();
  return guard::is_device(index) ? kSuccess : kInvalidArgument;
}

Status nvmlDeviceGetName(const void*, char* name, unsigned size) {
  std::snprintf(name, size, "%s", guard::profile().name);
  return kSuccess;
}

Status nvmlDeviceGetUUID(const void*, char* uuid, unsigned size) {
  std::snprintf(uuid, size, "GPU-00000000-0000-0000-0000-000000000000");
  return kSuccess;
}

Status nvmlDeviceGetCudaComputeCapability(const void*, int* major, int* minor) {
  *major = guard::profile().major;
  *minor = guard::profile().minor;
  return kSuccess;
}

Status nvmlDeviceGetMemoryInfo(const void*, MemoryInfo* memory) {
  if (guard::profile().integrated) return kNotSupported;
  *memory = {guard::profile().memory, guard::profile().memory, 0};
  return kSuccess;
}

Status nvmlSystemGetConfComputeState(unsigned state[3]) {
  state[0] = state[1] = state[2] = 0;
  return kSuccess;
}

// The first member is the structure's version.
Status nvmlSystemGetConfComputeSettings(unsigned settings[5]) {
  settings[1] = 0;
  return nvmlSystemGetConfComputeState(settings + 2);
}

// The GPUs of a server are taken to be joined by NVLink.
Status nvmlDeviceGetP2PStatus(const void*, const void*, int, int* status) {
  *status = 0;
  return kSuccess;
}

// No NVLink joins one node to another.
Status nvmlDeviceGetGpuFabricInfoV() { return kNotSupported; }

// torch looks up all that follow before it can say that memory has run out.
Status nvmlDeviceGetHandleByPciBusId_v2(const char*, const void** device) {
  return nvmlDeviceGetHandleByIndex_v2(0, device);
}

Status nvmlDeviceGetComputeRunningProcesses(const void*, unsigned* count) {
  *count = 0;
  return kSuccess;
}

Status nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = guard::kDriverVersion;
  return kSuccess;
}

Status nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
Status nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }
}
