"""Looks for a way round a failure of a deployment, and writes its bug report."""
