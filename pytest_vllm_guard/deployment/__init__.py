"""Works out what the installed vLLM would start with, given a `vllm serve` command line."""
