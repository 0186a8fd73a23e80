"""The cluster: translation, claim validation, the mode guard, budgets and reserved tiers."""
