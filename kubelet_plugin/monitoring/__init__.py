"""What is seen of the tenants: their `usage`, who is `idle`, and the HTTP `server` of metrics and probes."""
