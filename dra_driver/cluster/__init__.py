"""The model of the cluster: who holds what, whether a pod fits, and what is in its way.

All of it is pure functions over frozen data, so any part may use it. The command line uses all of it, and the
controller only `node_selectors`.

`snapshot` has the nodes, GPUs and shares, and `teams` the budgets. `needs` reads what a pod asks for, and
`fitting` searches the snapshot for a place. Nothing here talks to the API server.
"""
