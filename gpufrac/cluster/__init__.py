"""Reads a cluster for a person, who may not be allowed to see all of it."""
