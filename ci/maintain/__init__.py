"""Proves known bugs, plants faults, and writes the generated parts of the manual."""
