"""The GPU classes, and what this machine has."""
