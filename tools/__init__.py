"""Programs that build things from a checkout. They are not part of the wheel."""
