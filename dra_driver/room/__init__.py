"""Plans how to make room for a pod. All of it is pure functions over a `cluster.snapshot.Snapshot`.

Start at `planner`, which turns a waiting pod into a `cluster.holds.Hold`. It works on an `outlook`, the
cluster as it will be once what has begun is over. `grounds` says which pods may go, with the help of
`idle_pods`. `victims` finds the cheapest of those on one node, and `bounds` says which nodes are worth a
look. `moves` finds moved pods their new GPUs. The controller carries plans out, and `gpufrac defrag` and
`gpufrac explain` print them.
"""
