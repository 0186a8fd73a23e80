"""Turns KAI Scheduler's fraction annotations, and GPU resource names, into ResourceClaimTemplates.

The pure steps, in order, which `translator` joins:

- `workloads` finds an object's pod templates, and `pods` gives a typed view of each.
- `reading` turns annotations into a `GpuFraction` for each container, and `resources` does for limits.
- `fleet` finds the GPUs that a pod could land on, and `supply` chooses between shares and slots of them.
- `planning` makes a claim spec.
- `rewriting` attaches the claims to the pod and leaves a `record` of it.
- `packing` then adds the preferences that keep whole GPUs and nodes free.

`webhooks`, `store` and `collector` serve that in a cluster, and `offline` and `manifests` on files.
"""
