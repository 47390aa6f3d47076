"""Helpers and sample files for the tests."""
