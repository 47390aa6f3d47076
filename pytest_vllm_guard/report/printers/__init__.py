"""Prints a document. Only this package escapes its text or shortens it."""
