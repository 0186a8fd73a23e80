"""Turns KAI Scheduler's fraction annotations into ResourceClaimTemplates.

The pure steps, in order, which `translator` joins:

- `workloads` finds an object's pod templates, and `pods` gives a typed view of each.
- `reading` turns annotations into a `GpuFraction` for each container.
- `placement` finds the GPUs that a pod could land on, and `planning` makes a claim spec for them.
- `rewriting` attaches the claims to the pod and leaves a `record` of it.

`webhooks`, `store` and `collector` serve that in a cluster, and `offline` on files.
"""
