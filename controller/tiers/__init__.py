"""Enforces reserved tiers at admission. Their rules are in `dra_driver.reservations`."""
