"""A stand-in for the CUDA runtime, the driver and NVML. It checks launches and runs no kernel."""
