"""Stands in for the ranks that do not run."""
