"""Builds the simulator's native parts, and FlashInfer's modules for it."""
