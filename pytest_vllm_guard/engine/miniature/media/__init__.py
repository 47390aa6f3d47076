"""Gives a miniature images and sound, or pools its states, as its deployment does."""
