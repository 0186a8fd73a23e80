"""`gpufrac selftest`: tries whether the promises hold. `*_trials` observe, and `*_verdicts` judge."""
