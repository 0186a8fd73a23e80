"""What a claim needs on the node. `preparer` has its whole way, through `gpu_settings` and `cdi`.

`readiness` checks ahead that this would work. `recovery` and `holders` rebuild what has been lost.
Prepare sets no memory limit: `kubelet_plugin.limits` does, each time that a container starts.
"""
