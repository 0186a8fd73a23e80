"""What the controller, the plugin and `gpufrac usage` agree on about the series of usage."""

import hashlib

# For how long the controller goes on exporting a booking that has ended, so that a scrape is sure to see it.
LINGER_SECONDS = 600
# The product of a GPU whose slice has not been seen, and whose size is therefore unknown too.
UNKNOWN_PRODUCT = "unknown"


def short_id(*parts: str) -> str:
    return hashlib.blake2b("\0".join(parts).encode(), digest_size=8).hexdigest()


def share_label(claim_uid: str, device: str, share_id: str | None) -> str:
    """Joins what the controller says of a share with what its plugin does."""
    return short_id(claim_uid, device, share_id or "")
