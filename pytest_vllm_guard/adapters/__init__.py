"""The only code that knows one vLLM or FlashInfer release from another."""
