"""Says what an engine is asked to do."""
