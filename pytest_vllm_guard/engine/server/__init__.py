"""Runs the real `vllm serve` of a miniature, and watches it from within."""
