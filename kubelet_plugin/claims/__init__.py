"""Claims as data: the pure `plan` of their shares, the `store` of those prepared, and their `locks`."""
