"""The loop behind all periodic work, and the one behind a wait that has to poll."""

import logging
import threading
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

from dra_driver.errors import GpufracError

log = logging.getLogger(__name__)

T = TypeVar("T")


def repeat(
    work: Callable[[], None],
    seconds: float,
    wake: threading.Event | None = None,
    *,
    survive_bugs: bool = False,
) -> NoReturn:
    """Runs `work` now, and again after each pause of `seconds`, which setting `wake` cuts short.

    A GpufracError or an OSError is trouble outside the process: it is logged, unless the last turn said the
    same, and the next turn comes as usual. Any other exception is a bug. It is raised or, with
    `survive_bugs`, treated alike and logged with its traceback.
    """
    wake, said = wake or threading.Event(), None
    while True:
        wake.clear()
        try:
            work()
            said = None
        except Exception as error:
            is_bug = not isinstance(error, GpufracError | OSError)
            if is_bug and not survive_bugs:
                raise
            if str(error) != said:
                log.warning("%s", error, exc_info=is_bug)
            said = str(error)
        wake.wait(seconds)


def poll(
    ask: Callable[[], T], seconds: float, every: float, sleep: Callable[[float], None] = time.sleep
) -> T:
    """The first answer that is true, or else the last one after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (answer := ask()) and time.monotonic() <= deadline:
        sleep(every)
    return answer
