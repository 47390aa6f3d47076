"""Gives vLLM's loader a checkpoint, and watches what it fills."""
