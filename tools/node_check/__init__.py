"""Packs `gpufrac nodecheck` into one file that needs only Python: `python -m tools.node_check`."""
