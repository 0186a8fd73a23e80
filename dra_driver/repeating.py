"""The loop behind all periodic work, in the plugin and in the controller."""

import logging
import threading
from collections.abc import Callable
from typing import NoReturn

from dra_driver.errors import GpufracError

log = logging.getLogger(__name__)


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
