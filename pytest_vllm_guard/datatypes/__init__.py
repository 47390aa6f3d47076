"""Defines the types that users' tests import."""
