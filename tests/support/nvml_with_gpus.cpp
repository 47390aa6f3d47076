// An NVML with three B200s. The file named by USED_MIB says how much of each one's memory is in
// use.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>

extern "C" {

int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlInit() { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = 3, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t* gpu) { return *gpu = index + 1, 0; }
int nvmlDeviceGetHandleByUUID(const char* uuid, intptr_t* gpu) { return *gpu = atoi(uuid + 4), 0; }

int nvmlDeviceGetName(intptr_t, char* name, unsigned size) {
  return snprintf(name, size, "NVIDIA B200") < 0;
}

int nvmlDeviceGetUUID(intptr_t gpu, char* uuid, unsigned size) {
  return snprintf(uuid, size, "GPU-%ld", gpu) < 0;
}

int nvmlDeviceGetCudaComputeCapability(intptr_t, int* major, int* minor) {
  return *major = 10, *minor = 0;
}

int nvmlDeviceGetMemoryInfo(intptr_t, uint64_t total_free_used[3]) {
  uint64_t mib = 0;
  std::ifstream(getenv("USED_MIB")) >> mib;
  total_free_used[0] = total_free_used[1] = 1ULL << 37;
  total_free_used[2] = mib << 20;
  return 0;
}
}
