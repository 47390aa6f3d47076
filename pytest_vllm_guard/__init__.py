"""Kernel and engine regression tests for vLLM and FlashInfer, on a real or a simulated GPU."""
