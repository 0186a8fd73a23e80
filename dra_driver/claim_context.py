"""The claim that a thread is working on, which its logs and spans name."""

import hashlib
from contextvars import ContextVar

current_claim: ContextVar[str | None] = ContextVar("claim", default=None)


def claim_trace_id(claim_uid: str) -> int:
    # Hashed, because ratio samplers need uniform bits and a UUID has fixed ones.
    return int.from_bytes(hashlib.sha256(claim_uid.encode()).digest()[:16])
