"""Observes a running vLLM server from the outside, over HTTP."""
