# Two GPUs of every node for production alone. They have an MPS server, and so a fault domain, of their own.
apiVersion: fractions.dra.internal/v1alpha1
kind: SharingPolicy
rules:
- match: {index: [0, 1]}
  tier: production
  reservedFor: [production]
