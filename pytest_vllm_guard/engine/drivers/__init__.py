"""Drives an engine: stepped, free or over HTTP."""
