"""Measures making room: `make bench-room`. `trials` has real preemptions, and `scale` a large cluster."""
