"""Runs the searches of `explore`, and turns their finds into tests and scripts."""
