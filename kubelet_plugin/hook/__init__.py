"""The OCI hook that holds a container until its limit is set: the program, and the socket that it calls."""
