"""Judges the measurements of two live servers."""
