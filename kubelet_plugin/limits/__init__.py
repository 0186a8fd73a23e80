"""Running containers: the `enforcer` sets their limits, and `reclaim` notices one that lost its GPU."""
