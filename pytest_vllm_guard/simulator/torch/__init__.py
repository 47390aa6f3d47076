"""Runs torch on the simulated GPU."""
