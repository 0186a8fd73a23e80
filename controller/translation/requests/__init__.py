"""What a container asks for, read from its pod's annotations or from its resource limits."""
