"""Keeps the C heap from holding on to the most that a burst of pods ever needed."""

import ctypes

_M_ARENA_MAX = -8
_libc = ctypes.CDLL(None)
# Other C libraries have neither call, nor the arenas that make them worthwhile.
_IS_GLIBC = hasattr(_libc, "malloc_trim")


def share_one_arena() -> None:
    """Before any thread starts. An arena for each buys nothing under the interpreter's lock."""
    if _IS_GLIBC:
        _libc.mallopt(_M_ARENA_MAX, 1)


def give_back_free_pages() -> None:
    if _IS_GLIBC:
        _libc.malloc_trim(0)
