"""Ctrl-C as a request. A trial stops at its next wait, so a signal never cuts the cleaning up short."""

import signal
import threading

from gpufrac.daemon import stop_on_signals


class Interrupted(BaseException):
    """Like KeyboardInterrupt, it passes every handler of errors."""


def listen() -> threading.Event:
    stop = stop_on_signals()
    # A lost terminal, too.
    signal.signal(signal.SIGHUP, signal.getsignal(signal.SIGTERM))
    return stop


def pause(stop: threading.Event, seconds: float = 0) -> None:
    if stop.wait(seconds):
        raise Interrupted
