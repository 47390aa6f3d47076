// Prints what CUDA answers to calls at the edge of its rules, on a card or on the stand-in.
// cuda_answers.txt has the rows that the stand-in must give, and says where they come from.
//
// To list the calls that your Hopper card answers differently, run this in the checkout:
//   nvcc -std=c++20 -arch=sm_90 tests/support/cuda_probe.cu -lcuda -o probe && ./probe > card.txt
//   grep -v '^#' tests/support/cuda_answers.txt | grep -vxFf card.txt
//
// A row of a capture has "the call's status/the status of the capture's end" for 18 situations, or
// once if they agree. In order, the capture's mode is global, thread-local or relaxed; within
// those, the capturing thread calls or another does; and within those, the caller's own mode.
#include <cuda.h>
#include <cuda_runtime.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <functional>
#include <string>
#include <thread>
#include <vector>

__global__ void nothing() {}
__global__ void opted_in() {}
__global__ void large_clusters() {}
__global__ void linger() {
  for (int i = 0; i < 20; ++i) __nanosleep(1000000);
}

constexpr size_t kPage = 4096;
constexpr char kPtx[] = ".version 7.0\n.target sm_80\n.address_size 64\n.entry empty() { ret; }\n";
constexpr cudaMemcpyKind kAny = cudaMemcpyDefault;
const cudaStream_t legacy = nullptr;

// `origin` begins each capture, and `joined` is part of it. The other two are outside it.
cudaStream_t origin, joined, other, blocking;
// By when and where each was last recorded.
cudaEvent_t never, finished, unfinished, before, earlier, captured, spare;
char *device, *pinned, *pageable;
void *old_device, *old_pinned, *old_registered, *made;
cudaGraph_t graph, old_graph;
cudaGraphExec_t executable;
const char* only;

bool is_wanted(const std::string& name) { return !only || name == only; }

int launch(cudaStream_t stream, dim3 grid = 1, dim3 block = 1, size_t shared = 0,
           void (*kernel)() = nothing) {
  return cudaLaunchKernel(kernel, grid, block, nullptr, shared, stream);
}

int launch_by_driver(dim3 grid, dim3 block, unsigned shared = 0) {
  CUmodule module;
  CUfunction empty;
  cuModuleLoadData(&module, kPtx);
  cuModuleGetFunction(&empty, module, "empty");
  return cuLaunchKernel(empty, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared, other,
                        nullptr, nullptr);
}

int launch_clusters(unsigned blocks, unsigned size, void (*kernel)() = nothing) {
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {size, 1, 1};
  const cudaLaunchConfig_t config = {blocks, 32, 0, other, &cluster, 1};
  return cudaLaunchKernelEx(&config, kernel);
}

int launch_together(unsigned blocks, unsigned threads) {
  return cudaLaunchCooperativeKernel(nothing, blocks, threads, nullptr, 0, other);
}

int opt_in(int bytes) {
  return cudaFuncSetAttribute(opted_in, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

int resident(int threads, size_t shared) {
  int blocks;
  const int error =
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, nothing, threads, shared);
  return error ? -error : blocks;
}

int wait(cudaStream_t stream, cudaEvent_t event, unsigned flags = 0) {
  return cudaStreamWaitEvent(stream, event, flags);
}

int follow(cudaStream_t waiting, cudaStream_t awaited) {
  cudaEventRecord(spare, awaited);
  return wait(waiting, spare);
}

void spoil() { cudaStreamSynchronize(origin); }

int status_of(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  const int error = cudaStreamIsCapturing(stream, &status);
  return error ? error : status;
}

int type_of(const void* pointer) {
  cudaPointerAttributes found;
  cudaPointerGetAttributes(&found, pointer);
  return found.type;
}

int load_module() {
  CUmodule module;
  return cuModuleLoadData(&module, kPtx);
}

struct Batch {
  void *to = device, *from = pinned;
  size_t size = 8;
  cudaStream_t stream = other;
  size_t count = 2, attributes = 1;
  int order = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, version = 12080;
};

// The second of its two copies is the one described. CUDA 13 dropped the index of the failure.
int copy_batch(const Batch& batch) {
  void* function;
  cuGetProcAddress("cuMemcpyBatchAsync", &function, batch.version, 0, nullptr);
  void *to[] = {device + 64, batch.to}, *from[] = {pinned + 64, batch.from};
  size_t sizes[] = {8, batch.size}, first = 0, failed;
  CUmemcpyAttributes attribute = {CUmemcpySrcAccessOrder(batch.order)};
  const auto call = [&](auto... last) {
    using Call = int(void**, void**, size_t*, size_t, void*, size_t*, size_t, decltype(last)...);
    return reinterpret_cast<Call*>(function)(to, from, sizes, batch.count, &attribute, &first,
                                             batch.attributes, last...);
  };
  return batch.version < 13000 ? call(&failed, batch.stream) : call(batch.stream);
}

int there_and_back(char* host, int version) {
  host[0] = 7, host[8] = 0;
  copy_batch({.from = host, .version = version});
  copy_batch({.to = host + 8, .from = device, .version = version});
  cudaStreamSynchronize(other);
  return host[8];
}

void set_up(unsigned origin_flags) {
  cudaStreamCreateWithFlags(&origin, origin_flags);
  cudaStreamCreateWithFlags(&joined, cudaStreamNonBlocking);
  cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking);
  cudaStreamCreate(&blocking);
  for (auto* each : {&never, &finished, &unfinished, &before, &earlier, &captured, &spare}) {
    cudaEventCreate(each);
  }
  cudaMalloc(&old_device, kPage);
  cudaMallocHost(&old_pinned, kPage);
  cudaHostRegister(old_registered = pageable + 8 * kPage, kPage, 0);
  launch(origin);
  cudaStreamBeginCapture(origin, cudaStreamCaptureModeGlobal);
  launch(origin);
  cudaEventRecord(earlier, origin);
  cudaStreamEndCapture(origin, &old_graph);
  cudaGraphInstantiateWithFlags(&executable, old_graph, 0);
  cudaEventRecord(finished, other);
  cudaEventRecord(before, origin);
  cudaDeviceSynchronize();
}

void tear_down() {
  cudaDeviceSynchronize();
  for (int page = 0; page < 9; ++page) cudaHostUnregister(pageable + page * kPage);
  for (cudaStream_t each : {origin, joined, other, blocking}) cudaStreamDestroy(each);
  cudaGetLastError();
}

void outside_capture(const std::string& name, const std::function<long()>& call) {
  if (!is_wanted(name)) return;
  set_up(cudaStreamNonBlocking);
  std::printf("%s: %ld\n", name.c_str(), call());
  tear_down();
}

void in_capture(const std::string& name, unsigned origin_flags, const std::function<int()>& call) {
  if (!is_wanted(name)) return;
  const auto modes = {cudaStreamCaptureModeGlobal, cudaStreamCaptureModeThreadLocal,
                      cudaStreamCaptureModeRelaxed};
  std::vector<std::string> cells;
  for (const auto capture_mode : modes) {
    for (const bool is_another_thread : {false, true}) {
      for (auto own_mode : modes) {
        set_up(origin_flags);
        if (name.find("unfinished") != name.npos) launch(other, 1, 1, 0, linger);
        cudaEventRecord(unfinished, other);
        cudaStreamBeginCapture(origin, capture_mode);
        launch(origin);
        cudaEventRecord(captured, origin);
        wait(joined, captured);
        int status;
        const auto make_call = [&] {
          cudaSetDevice(0);
          cudaThreadExchangeStreamCaptureMode(&own_mode);
          status = call();
          cudaThreadExchangeStreamCaptureMode(&own_mode);
        };
        is_another_thread ? std::thread(make_call).join() : make_call();
        const int end = cudaStreamEndCapture(origin, &graph);
        cells.push_back(std::to_string(status) + "/" + std::to_string(end));
        tear_down();
      }
    }
  }
  if (std::count(cells.begin(), cells.end(), cells[0]) == cells.size()) cells.resize(1);
  std::printf("%s:", name.c_str());
  for (const std::string& cell : cells) std::printf(" %s", cell.c_str());
  std::puts("");
}

#define ROW(...) outside_capture(#__VA_ARGS__, [] { return long((__VA_ARGS__)); })
#define CAPTURE(...) \
  in_capture("capture, " #__VA_ARGS__, cudaStreamNonBlocking, [] { return int((__VA_ARGS__)); })
// The legacy stream waits for blocking streams. torch's own streams are not blocking.
#define BOTH(...)       \
  CAPTURE(__VA_ARGS__); \
  in_capture("blocking capture, " #__VA_ARGS__, 0, [] { return int((__VA_ARGS__)); })

float elapsed;
size_t free_bytes, total_bytes;
cudaStream_t new_stream;

void waiting_on_the_host() {
  BOTH(cudaDeviceSynchronize());
  CAPTURE(cuCtxSynchronize());
  CAPTURE(cudaStreamSynchronize(origin));
  CAPTURE(cudaStreamSynchronize(joined));
  CAPTURE(cudaStreamSynchronize(other));
  BOTH(cudaStreamSynchronize(blocking));
  BOTH(cudaStreamSynchronize(legacy));
  BOTH(cudaStreamSynchronize(cudaStreamLegacy));
  BOTH(cudaStreamSynchronize(cudaStreamPerThread));
  CAPTURE(cudaStreamQuery(origin));
  CAPTURE(cudaStreamQuery(joined));
  CAPTURE(cudaStreamQuery(other));
  BOTH(cudaStreamQuery(legacy));
  CAPTURE(cudaEventQuery(never));
  CAPTURE(cudaEventQuery(finished));
  CAPTURE(cudaEventQuery(before));
  CAPTURE(cudaEventQuery(earlier));
  CAPTURE(cudaEventQuery(captured));
  CAPTURE(cudaEventSynchronize(never));
  CAPTURE(cudaEventSynchronize(finished));
  CAPTURE(cudaEventSynchronize(unfinished));
  CAPTURE(cudaEventSynchronize(before));
  CAPTURE(cudaEventSynchronize(earlier));
  CAPTURE(cudaEventSynchronize(captured));
  CAPTURE(cudaEventRecord(captured, other), cudaEventSynchronize(captured));
  CAPTURE(cudaEventRecordWithFlags(spare, origin, cudaEventRecordExternal), cudaEventQuery(spare));
  CAPTURE(cudaEventElapsedTime(&elapsed, finished, before));
  CAPTURE(cudaEventElapsedTime(&elapsed, finished, captured));
  ROW(cudaEventQuery(earlier));
  ROW(cudaEventSynchronize(earlier));
  ROW(cudaEventElapsedTime(&elapsed, finished, earlier));
  ROW(cudaEventRecord(earlier, other), cudaEventSynchronize(earlier));
}

void waiting_in_streams() {
  CAPTURE(wait(origin, never));
  CAPTURE(wait(origin, finished));
  CAPTURE(wait(origin, unfinished));
  CAPTURE(wait(origin, before));
  CAPTURE(wait(origin, earlier));
  CAPTURE(wait(origin, captured));
  CAPTURE(wait(joined, finished));
  CAPTURE(wait(other, finished));
  CAPTURE(wait(other, earlier));
  CAPTURE(wait(other, captured));
  BOTH(wait(legacy, captured));
  BOTH(wait(legacy, finished));
  CAPTURE(wait(origin, never, cudaEventWaitExternal));
  CAPTURE(wait(origin, finished, cudaEventWaitExternal));
  CAPTURE(wait(origin, earlier, cudaEventWaitExternal));
  CAPTURE(wait(origin, captured, cudaEventWaitExternal));
  CAPTURE(wait(other, finished, cudaEventWaitExternal));
  CAPTURE(wait(other, captured, cudaEventWaitExternal));
  CAPTURE(follow(origin, other));
  CAPTURE(launch(other), follow(origin, other));
  BOTH(follow(origin, legacy));
  BOTH(cudaEventRecord(spare, legacy));
  CAPTURE(cudaEventRecordWithFlags(spare, other, cudaEventRecordExternal));
  CAPTURE(cudaEventRecordWithFlags(spare, origin, cudaEventRecordExternal), wait(origin, spare));
  CAPTURE(cudaEventRecordWithFlags(spare, origin, cudaEventRecordExternal), wait(other, spare),
          status_of(other));
  CAPTURE(cudaEventRecordWithFlags(captured, origin, cudaEventRecordExternal),
          wait(other, captured), status_of(other));
  CAPTURE(cudaEventRecordWithFlags(spare, joined, cudaEventRecordExternal));
  CAPTURE(wait(joined, finished, cudaEventWaitExternal));
  ROW(wait(other, earlier));
  ROW(wait(other, never));
}

void work_in_streams() {
  CAPTURE(launch(origin));
  CAPTURE(launch(joined));
  CAPTURE(launch(joined), follow(origin, joined));
  CAPTURE(launch(joined), follow(origin, joined), launch(joined));
  CAPTURE(launch(joined), follow(other, joined), follow(origin, other));
  CAPTURE(launch(other));
  BOTH(launch(blocking));
  BOTH(launch(legacy));
  BOTH(launch(cudaStreamPerThread));
  CAPTURE(wait(blocking, captured), launch(legacy));
  CAPTURE(launch(origin, 0));
  CAPTURE(cudaGraphLaunch(executable, origin));
  CAPTURE(cudaGraphLaunch(executable, other));
  BOTH(cudaGraphLaunch(executable, legacy));
  CAPTURE(cudaGraphInstantiateWithFlags(&executable, old_graph, 0));
  CAPTURE(cudaGraphExecDestroy(executable));
  CAPTURE(cudaGraphDestroy(old_graph));
  CAPTURE(load_module());
  CAPTURE(opt_in(1024));
  CAPTURE(cudaStreamCreate(&new_stream));
  CAPTURE(cudaEventCreate(&spare));
  CAPTURE(cudaEventDestroy(captured));
  CAPTURE(status_of(joined));
  CAPTURE(status_of(other));
  BOTH(status_of(legacy));
}

void memory_in_a_capture() {
  CAPTURE(cudaMalloc(&made, kPage));
  CAPTURE(cudaFree(old_device));
  CAPTURE(cudaFree(nullptr));
  CAPTURE(cudaHostAlloc(&made, kPage, 0));
  CAPTURE(cudaMallocHost(&made, kPage));
  CAPTURE(cudaFreeHost(old_pinned));
  CAPTURE(cudaFreeHost(nullptr));
  CAPTURE(cudaHostRegister(pageable, kPage, 0));
  CAPTURE(cudaHostUnregister(old_registered));
  CAPTURE(cudaMemGetInfo(&free_bytes, &total_bytes));
  CAPTURE(type_of(device));
  BOTH(cudaMemcpy(device, pinned, 8, kAny));
  BOTH(cudaMemcpy(pageable, device, 8, kAny));
  BOTH(cudaMemcpy(device, device + 8, 8, kAny));
  BOTH(cudaMemset(device, 0, 8));
  CAPTURE(cudaMemcpyAsync(device, pinned, 8, kAny, origin));
  CAPTURE(cudaMemcpyAsync(device, pageable, 8, kAny, origin));
  CAPTURE(cudaMemcpyAsync(pinned, device, 8, kAny, origin));
  CAPTURE(cudaMemcpyAsync(pageable, device, 8, kAny, origin));
  CAPTURE(cudaMemcpyAsync(pageable, device, 8, kAny, other));
  CAPTURE(cudaMemcpyAsync(device, pinned, 8, kAny, joined));
  CAPTURE(cudaMemcpyAsync(device, pinned, 0, kAny, joined));
  BOTH(cudaMemcpyAsync(device, pinned, 8, kAny, legacy));
  CAPTURE(cudaMemcpy2DAsync(device, 16, pinned, 16, 8, 2, kAny, origin));
  CAPTURE(cudaMemsetAsync(device, 0, 8, origin));
  CAPTURE(cudaMemsetAsync(device, 0, 0, joined));
  BOTH(cudaMemsetAsync(device, 0, 8, legacy));
  CAPTURE(copy_batch({.stream = origin}));
  CAPTURE(copy_batch({}));
}

void beginnings_and_ends() {
  CAPTURE(cudaStreamEndCapture(origin, &graph));
  CAPTURE(cudaStreamEndCapture(joined, &graph));
  CAPTURE(cudaStreamEndCapture(other, &graph));
  CAPTURE(cudaStreamBeginCapture(origin, cudaStreamCaptureModeGlobal));
  CAPTURE(cudaStreamBeginCapture(joined, cudaStreamCaptureModeGlobal));
  CAPTURE(spoil(), status_of(origin));
  CAPTURE(spoil(), status_of(joined));
  CAPTURE(spoil(), launch(origin));
  CAPTURE(spoil(), launch(joined));
  CAPTURE(spoil(), launch(other));
  CAPTURE(spoil(), cudaMemcpyAsync(device, pinned, 8, kAny, origin));
  CAPTURE(spoil(), cudaMemsetAsync(device, 0, 8, origin));
  CAPTURE(spoil(), cudaEventRecord(spare, origin));
  CAPTURE(spoil(), wait(origin, captured));
  CAPTURE(spoil(), wait(origin, finished));
  CAPTURE(spoil(), wait(other, captured));
  CAPTURE(spoil(), cudaEventQuery(captured));
  CAPTURE(spoil(), cudaStreamSynchronize(origin));
  CAPTURE(spoil(), cudaDeviceSynchronize());
  CAPTURE(spoil(), cudaMalloc(&made, kPage));
  CAPTURE(launch(joined), spoil(), 0);
  ROW(cudaStreamBeginCapture(legacy, cudaStreamCaptureModeGlobal));
  ROW(cudaStreamEndCapture(origin, &graph));
}

void launch_limits() {
  ROW(launch(other, 0));
  ROW(launch(other, 0x80000000));
  ROW(launch(other, {1, 65535}));
  ROW(launch(other, {1, 65536}));
  ROW(launch(other, {1, 1, 65536}));
  ROW(launch(other, 1, 0));
  ROW(launch(other, 1, 1024));
  ROW(launch(other, 1, 1025));
  ROW(launch(other, 1, {32, 33}));
  ROW(launch(other, 1, {1, 1, 64}));
  ROW(launch(other, 1, {1, 1, 65}));
  ROW(launch(other, 1, 1, 49152));
  ROW(launch(other, 1, 1, 49153));
  ROW(launch_by_driver(1, 1024));
  ROW(launch_by_driver(0, 1));
  ROW(launch_by_driver({1, 65536}, 1));
  ROW(launch_by_driver(1, 1025));
  ROW(launch_by_driver(1, 1, 49153));
  ROW(opt_in(232448));
  ROW(opt_in(232449));
  ROW(opt_in(-1));
  ROW(opt_in(232448), launch(other, 1, 1, 232448, opted_in));
  ROW(opt_in(1024), launch(other, 1, 1, 1025, opted_in));
  ROW(launch_clusters(16, 8));
  ROW(launch_clusters(9, 3));
  ROW(launch_clusters(9, 2));
  ROW(launch_clusters(16, 0));
  ROW(launch_clusters(16, 16));
  cudaFuncSetAttribute(large_clusters, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  ROW(launch_clusters(16, 16, large_clusters));
  ROW(launch_clusters(32, 32, large_clusters));
  ROW(launch_together(264, 1024));
  ROW(launch_together(265, 1024));
  ROW(resident(32, 0));
  ROW(resident(96, 0));
  ROW(resident(128, 49152));
  ROW(resident(128, 49153));
  ROW(resident(1025, 0));
  ROW(resident(0, 0));
}

void memory() {
  ROW(cudaMalloc(&made, size_t{1} << 40));
  ROW(cudaMalloc(&made, 0), made != nullptr);
  ROW(cudaFree(device + 8));
  ROW(cudaFree(old_pinned));
  ROW(cudaFreeHost(old_device));
  ROW(cudaFreeHost(old_registered));
  ROW(cudaMemcpy(device, pageable, kPage + 1, kAny));
  ROW(cudaMemset(device, 0, kPage + 1));
  ROW(cudaSetDevice(99));
  ROW(type_of(pageable));
  ROW(type_of(old_registered));
  ROW(cudaHostRegister(pageable, 2 * kPage, 0), type_of(pageable + kPage));
  ROW(cudaHostRegister(pageable, kPage, 0), type_of(pageable + kPage));
  ROW(cudaHostRegister(pageable, 100, 0), type_of(pageable + 200));
  ROW(cudaHostRegister(pageable, kPage, 0), cudaHostRegister(pageable + kPage, kPage, 0));
  ROW(cudaHostRegister(pageable, 100, 0), made = pageable + 200,
      cudaHostRegister(made, 100, 0) + 1000 * cudaHostUnregister(made));
  ROW(cudaHostRegister(pageable, 0, 0));
  ROW(cudaHostRegister(nullptr, kPage, 0));
  ROW(cudaHostRegister(old_registered, kPage, 0));
  ROW(cudaHostRegister(pageable + 7 * kPage, 2 * kPage, 0));
  ROW(cudaHostRegister(pinned, kPage, 0));
  ROW(cudaHostRegister(device, kPage, 0));
  ROW(cudaHostUnregister(old_registered), type_of(old_registered));
  ROW(cudaHostUnregister(pageable));
  ROW(cudaHostUnregister(pageable + 8 * kPage + 8));
  ROW(cudaHostUnregister(old_pinned));
  ROW(cudaHostGetDevicePointer(&made, old_registered, 0), made == old_registered);
  ROW(cudaHostGetDevicePointer(&made, pageable, 0));
  ROW(cudaHostRegister(pageable, 100, 0), cudaMemcpy(device, pageable, 200, kAny));
  ROW(there_and_back(pinned, 12080));
  ROW(there_and_back(pinned, 13000));
  ROW(there_and_back(pageable, 12080));
  ROW(there_and_back(pageable + 8 * kPage, 12080));
  ROW(copy_batch({.from = device + 8}));
  ROW(copy_batch({.size = 0}));
  ROW(copy_batch({.size = kPage + 1}));
  ROW(copy_batch({.stream = legacy}));
  ROW(copy_batch({.stream = cudaStreamLegacy}));
  ROW(copy_batch({.count = 0}));
  ROW(copy_batch({.attributes = 0}));
  ROW(copy_batch({.order = CU_MEMCPY_SRC_ACCESS_ORDER_INVALID}));
  ROW(copy_batch({.order = CU_MEMCPY_SRC_ACCESS_ORDER_ANY}));
}

int attribute(CUdevice_attribute which) {
  int value = -1;
  cuDeviceGetAttribute(&value, which, 0);
  return value;
}

#define ATTRIBUTE(name) outside_capture(#name, [] { return attribute(CU_DEVICE_ATTRIBUTE_##name); })

void attributes() {
  ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR);
  ATTRIBUTE(COMPUTE_CAPABILITY_MINOR);
  ATTRIBUTE(MULTIPROCESSOR_COUNT);
  ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK);
  ATTRIBUTE(RESERVED_SHARED_MEMORY_PER_BLOCK);
  ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR);
  ATTRIBUTE(MAX_THREADS_PER_BLOCK);
  ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR);
  ATTRIBUTE(MAX_REGISTERS_PER_BLOCK);
  ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR);
  ATTRIBUTE(MAX_GRID_DIM_X);
  ATTRIBUTE(MAX_GRID_DIM_Y);
  ATTRIBUTE(MAX_GRID_DIM_Z);
  ATTRIBUTE(WARP_SIZE);
  ATTRIBUTE(INTEGRATED);
  ATTRIBUTE(COOPERATIVE_LAUNCH);
  ATTRIBUTE(CLUSTER_LAUNCH);
  ATTRIBUTE(UNIFIED_ADDRESSING);
  ATTRIBUTE(CAN_USE_64_BIT_STREAM_MEM_OPS);
  ATTRIBUTE(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
  ROW(cudaMemGetInfo(&free_bytes, &total_bytes), total_bytes >> 20);
}

// With the name of a row, it prints that row alone.
int main(int count, char** arguments) {
  only = count > 1 ? arguments[1] : nullptr;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  cudaMalloc(&device, kPage);
  cudaMallocHost(&pinned, kPage);
  pageable = static_cast<char*>(
      mmap(nullptr, 16 * kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  for (auto* rows : {attributes, launch_limits, memory, waiting_on_the_host, waiting_in_streams,
                     work_in_streams, memory_in_a_capture, beginnings_and_ends}) {
    rows();
  }
}
