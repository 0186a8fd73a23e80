"""Tells each pod that waits for a GPU why, so that its owner needs no rights outside its namespace.

`finder` keeps the reasons up to date within a share of the processor, and `writer` writes those that have
changed as events, at a bounded rate.
"""
