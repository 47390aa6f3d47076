"""Fits vLLM, FlashInfer and the other kernel libraries to the simulated GPU."""
