"""Runs torch's operations on the simulated GPU's memory."""
