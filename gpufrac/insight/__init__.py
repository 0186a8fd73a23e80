"""What `status`, `top` and `explain` know: read once at the edge, reasoned about purely, then drawn."""
