"""Measures making room: `make bench-room`. Its parts are `starts`, `preemptions` and `scale`."""
