"""The model of the cluster: who holds what, whether a pod fits, and what is in its way.

All of it is pure functions over frozen data. The command line fills it from lists, and the controller's
leader from watches.

`snapshot` has the nodes, GPUs and shares, with `pods`, `teams`, `holds` and `disruption_budgets` as its
parts. `needs` reads what a pod asks for, and `fitting` searches the snapshot for a place. `node_filters` has
the scheduler's checks that are not about GPUs. Nothing here talks to the API server.
"""
