"""Tells Prometheus who booked what, from when until when. `gpufrac usage` adds it up.

Every replica exports the same bookings, each with when it saw them begin and end. A reader takes the earliest
start and the latest end, so replicas, restarts and missed scrapes neither add nor lose anything.
"""
