"""Reserved tiers: GPUs that a node policy keeps for some namespaces."""
