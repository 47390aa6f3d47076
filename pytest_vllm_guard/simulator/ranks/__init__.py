"""Stands in for the ranks that do not run, and joins those that do."""
