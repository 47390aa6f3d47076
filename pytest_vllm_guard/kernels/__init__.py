"""Checks one kernel call at a time. Each folder here is a kernel family."""
