"""Writes the manual's reference from the code. A page marks each generated part with a pair of comments."""
