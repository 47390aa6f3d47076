"""Searches for an order of events that breaks an engine."""
