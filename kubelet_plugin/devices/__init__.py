"""The node's GPUs: what `discovery` finds, and what each `offers` under a policy."""
