"""What Prometheus and the kubelet's probes read: each container's `usage`, and the HTTP `server`.

Sampling `usage` is also what has the enforcer check each limit, and restore one that has changed.
"""
