"""Compiles Triton's kernels for the simulated GPU, and interprets them on the CPU."""
