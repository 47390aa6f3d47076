"""Holds what every subject shares: errors, evidence, the cache, files and probing."""
