"""These need torch, Triton and the CUDA toolkit."""
