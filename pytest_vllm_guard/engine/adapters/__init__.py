"""Holds the engine suite's calls into vLLM. They probe each release and compare no versions."""
