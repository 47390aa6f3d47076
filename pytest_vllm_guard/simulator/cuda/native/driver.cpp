// The driver calls that load and launch kernels: prebuilt ones, and those compiled at run time.
#include "driver.h"

#include <cuda.h>
#include <elf.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <fstream>
#include <set>

#include "kernels.h"
#include "log.h"
#include "profile.h"
#include "triton_text.h"

using namespace guard;

namespace {

struct Module : std::set<std::string> {
  bool is_ptx = false;
  std::string text = {};  // It is kept where every kernel is executed, and has code.
};

// How many clusters fit depends on how a chip's multiprocessors are grouped, which varies.
std::atomic<bool> clusters_are_scarce = false;

int count_clusters(dim3 size) {
  append_to_log("clusters");
  const unsigned blocks = std::max(1u, size.x * size.y * size.z);
  return clusters_are_scarce ? 1 : profile().multiprocessors / blocks;
}

Module functions_in(const char* image) {
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(image);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(image + header.e_shoff);
  Module functions;
  for (const auto* section = sections; section < sections + header.e_shnum; ++section) {
    if (section->sh_type != SHT_SYMTAB) continue;
    const char* names = image + sections[section->sh_link].sh_offset;
    const auto* symbols = reinterpret_cast<const Elf64_Sym*>(image + section->sh_offset);
    for (size_t i = 0; i < section->sh_size / sizeof(Elf64_Sym); ++i) {
      if (ELF64_ST_TYPE(symbols[i].st_info) == STT_FUNC)
        functions.insert(names + symbols[i].st_name);
    }
  }
  return functions;
}

bool is_ptx(const char* image) {
  image += std::strspn(image, " \n");
  return !std::strncmp(image, "//", 2) || !std::strncmp(image, ".version", 8);
}

Module entries_in(const char* ptx) {
  Module functions{{}, true};
  if (!policy().computes_only_steering && std::strstr(ptx, ".target"))
    functions.text = policy().replays_graphs ? with_warps_in_step(ptx) : ptx;
  for (const char* at = ptx; (at = std::strstr(at, ".entry "));) {
    at += std::strlen(".entry ");
    functions.emplace(at, std::strcspn(at, "( \n"));
  }
  return functions;
}

}  // namespace

extern "C" {

void guard_set_scarce_clusters(bool scarce) { clusters_are_scarce = scarce; }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  // Libraries load a few lines of PTX to find out what the GPU can do.
  if (const auto* text = static_cast<const char*>(image); text && is_ptx(text)) {
    *module = reinterpret_cast<CUmodule>(new Module(entries_in(text)));
    return CUDA_SUCCESS;
  }
  const auto* header = static_cast<const Elf64_Ehdr*>(image);
  if (!image || std::strncmp(static_cast<const char*>(image), ELFMAG, SELFMAG) ||
      header->e_machine != EM_CUDA) {
    return driver_gap("cuModuleLoadData of neither PTX nor a cubin");
  }
  *module = reinterpret_cast<CUmodule>(new Module(functions_in(static_cast<const char*>(image))));
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const auto* functions = reinterpret_cast<const Module*>(module);
  if (!functions || !functions->count(name)) {
    return driver_refusal(cudaErrorSymbolNotFound, "a kernel that its cubin lacks: ", name);
  }
  const std::string& found = *functions->find(name);
  kernel_at(&found).name = found.c_str();
  kernel_at(&found).is_from_ptx = functions->is_ptx;
  if (!functions->text.empty()) kernel_at(&found).ptx = functions->text.c_str();
  *function = reinterpret_cast<CUfunction>(const_cast<std::string*>(&found));
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  std::ostringstream image;
  if (!(image << std::ifstream(path).rdbuf())) return CUDA_ERROR_FILE_NOT_FOUND;
  return cuModuleLoadData(module, image.str().c_str());
}

// A library is a module, and its kernels are functions.
CUresult cuLibraryLoadFromFile(CUlibrary* library, const char* path, CUjit_option*, void**,
                               unsigned, CUlibraryOption*, void**, unsigned) {
  return cuModuleLoad(reinterpret_cast<CUmodule*>(library), path);
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  return cuModuleLoadData(reinterpret_cast<CUmodule*>(library), image);
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  return cuModuleGetFunction(reinterpret_cast<CUfunction*>(kernel),
                             reinterpret_cast<CUmodule>(library), name);
}

CUresult cuLibraryGetKernelCount(unsigned* count, CUlibrary library) {
  *count = reinterpret_cast<Module*>(library)->size();
  return CUDA_SUCCESS;
}

// DeepGEMM calls this for each kernel that it has compiled.
CUresult cuLibraryEnumerateKernels(CUkernel* kernels, unsigned count, CUlibrary library) {
  for (const std::string& name : *reinterpret_cast<Module*>(library)) {
    if (!count--) break;
    append_to_log(join("\t", "compiled", name));
    cuLibraryGetKernel(kernels++, library, name.c_str());
  }
  return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  *function = reinterpret_cast<CUfunction>(kernel);
  return CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute which, int value, CUkernel kernel, CUdevice) {
  return cuFuncSetAttribute(reinterpret_cast<CUfunction>(kernel), which, value);
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction function) {
  if (!policy().launches_torch && !kernel_at(function).is_from_ptx) return driver_gap(__func__);
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? kMaxThreadsPerBlock
           : which == CU_FUNC_ATTRIBUTE_NUM_REGS            ? kAssumedResources.registers
                                                            : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return driver_call([&] { return set_kernel_attribute(function, attribute, value); });
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction, const CUlaunchConfig* config) {
  *clusters = count_clusters(cluster_of(*config));
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxPotentialClusterSize(int* size, CUfunction function, const CUlaunchConfig*) {
  *size = profile().major < 9 ? 1 : largest_cluster(kernel_at(function));
  return CUDA_SUCCESS;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void*,
                                           const cudaLaunchConfig_t* config) {
  *clusters = count_clusters(cluster_of(*config));
  return cudaSuccess;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned width,
                        unsigned height, unsigned depth, unsigned shared, CUstream stream,
                        void** arguments, void**) {
  const LaunchShape shape = {{x, y, z}, {width, height, depth}, shared, stream};
  return driver_call([&] { return launch(function, shape, arguments); });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  const LaunchShape shape = {{config->gridDimX, config->gridDimY, config->gridDimZ},
                             {config->blockDimX, config->blockDimY, config->blockDimZ},
                             config->sharedMemBytes,
                             config->hStream,
                             cluster_of(*config),
                             is_cooperative(*config)};
  return driver_call([&] { return launch(function, shape, arguments); });
}
}
