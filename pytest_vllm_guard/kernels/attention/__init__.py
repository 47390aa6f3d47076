"""Causal attention, through FlashInfer's API and through vLLM's backends."""
