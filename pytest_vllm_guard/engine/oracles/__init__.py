"""States what an engine must do, without reference to any release of vLLM."""
