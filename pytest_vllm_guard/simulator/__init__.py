"""The machine in place of a GPU: a stand-in for CUDA and NVML, a PTX executor, a CPU platform."""
