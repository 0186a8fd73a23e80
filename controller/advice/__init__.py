"""Warnings about objects that gpufrac admits, and that will not do what their writer expects.

Each module but `webhook` is pure. `findings` joins them for admission, and `files` for the command line.
"""
