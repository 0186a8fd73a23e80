"""Turns KAI Scheduler's fraction annotations, and GPU resource names, into ResourceClaimTemplates.

The pure steps, in order, which `translator` joins:

- `workloads` finds an object's pod templates, and `pods` gives a typed view of each.
- `requests` reads what each container asks for, as a `model.GpuFraction`.
- `claims` turns that into a claim spec, and `templates` names it.
- `rewriting` attaches the claims to the pod and leaves a `record` of it.

`packing` is a separate step after `translator`. It adds the preferences that keep whole GPUs and nodes free.
`live` runs both in a cluster, starting at `live.webhooks`, and `files` runs both on manifests.
"""
