"""Describes the GPU classes, and finds out which GPUs this machine has."""
