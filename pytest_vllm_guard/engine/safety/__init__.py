"""Keeps a deployment from touching what it names."""
