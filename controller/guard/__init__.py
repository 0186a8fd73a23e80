"""The mode guard: refuses an allocation that would put two compute modes on one GPU."""
