"""Starts vLLM on a command line, in stages. `check` stops after the first ones."""
