"""Runs a command inside a sandbox and stands in for it outside, passing on signals and its exit status.

Run as `python -m sandbox.enter PID COMMAND...`, where PID is any process of the sandbox.
"""

import os
import signal
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from sandbox import cgroups, linux

_FORWARDED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_SENT_BY_KERNEL = 0x80


def enter(pid: int, command: list[str], environment: dict[str, str]) -> NoReturn:
    cgroup = cgroups.of_component("exec", Path(f"/proc/{pid}/root"))
    cgroup.mkdir(exist_ok=True)  # Each time, since systemd removes a user's empty cgroups at logout.
    cgroups.join(cgroup)
    change_namespaces(pid, linux.NAMESPACES)
    watched = {*_FORWARDED, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    if not (child := os.fork()):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _become(command, environment)
    while True:
        received = signal.sigwaitinfo(watched)
        if received.si_signo == signal.SIGCHLD:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                code = os.waitstatus_to_exitcode(status)
                os._exit(code if code >= 0 else 128 - code)
        elif received.si_code != _SENT_BY_KERNEL:  # The terminal's signals reach the child by themselves.
            os.kill(child, received.si_signo)


def change_namespaces(pid: int, names: Iterable[str]) -> None:
    """Enters these namespaces of `pid`, and stays in the working directory."""
    cwd, cwd_handle = Path.cwd(), os.open(".", os.O_PATH)
    linux.enter_namespaces(pid, *names)
    try:
        os.chdir(cwd)
    except OSError:  # Hidden by one of the sandbox's mounts.
        os.fchdir(cwd_handle)


def _become(command: list[str], environment: dict[str, str]) -> NoReturn:
    linux.signal_on_parent_death(signal.SIGKILL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


if __name__ == "__main__":
    enter(int(sys.argv[1]), sys.argv[2:], dict(os.environ))
