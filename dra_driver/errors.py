"""The one kind of error that is meant for people."""


class GpufracError(Exception):
    """A failure whose message names the cause and, where there is one, the fix."""
