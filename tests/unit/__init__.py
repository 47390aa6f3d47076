"""These need no vLLM, torch or CUDA toolkit, and end within a minute."""
