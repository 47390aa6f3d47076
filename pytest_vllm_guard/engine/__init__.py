"""Drives the installed vLLM's engine through scenarios, and its server under load."""
