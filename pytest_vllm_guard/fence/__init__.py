"""Keeps the processes that work on a deployment away from its addresses, files and code.

The fence is a preloaded library, so it needs no privileges. It stops a library that does what its
settings say. It is no sandbox for code that means harm.
"""
