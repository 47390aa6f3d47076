"""Scores the product on public bugs. docs/trials.md has the rule and the score."""
