"""Finds the cause of a crash in its logs."""
