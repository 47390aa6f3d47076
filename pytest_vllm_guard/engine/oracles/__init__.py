"""What an engine must do, stated without reference to any release of vLLM."""
