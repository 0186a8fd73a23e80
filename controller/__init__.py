"""The cluster: annotation translation, claim validation and the mode guard."""
