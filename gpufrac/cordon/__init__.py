"""Taking one GPU out of service: `cordon`, `uncordon` and `drain`."""
