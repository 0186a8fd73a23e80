"""Kubernetes versions, as numbers that can be compared."""

import re

Version = tuple[int, int, int]

OLDEST_VERSION: Version = (1, 34, 0)


def parse_version(text: str) -> Version:
    """Reads the likes of v1.34.3-gke.100. One that cannot be read counts as the oldest, with every fault."""
    match = re.match(r"v?(\d+)\.(\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2]), int(match[3])) if match else OLDEST_VERSION
