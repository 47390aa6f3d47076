"""Kernel and engine regression tests for vLLM and FlashInfer, on a real or a simulated GPU.

An isolated or simulated process imports this package before pytest does. PYTEST_DONT_REWRITE
keeps pytest from warning of that.
"""
