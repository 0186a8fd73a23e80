"""Claim validation: mistakes in a claim or template show at `kubectl apply`, with the right form."""
