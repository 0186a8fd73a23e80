"""What Prometheus and the kubelet's probes read: each container's `usage`, and the HTTP `server`."""
