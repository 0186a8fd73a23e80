"""Measurements of gpufrac in a sandbox. They run from a checkout and are not part of the wheel."""
