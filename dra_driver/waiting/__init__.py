"""Why a pod waits for a GPU, in words. `explain` prints them, and the controller writes them as events.

A pod's owner reads them, so no sentence names another namespace or its pods. All of it is pure functions over
a `Snapshot`.
"""
