"""How commands draw what they know, for a terminal and as JSON."""
