"""Compiles Triton's kernels for the simulated GPU, and runs them on the CPU."""
