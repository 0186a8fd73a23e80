"""One run of a program: its arguments and input, and how its output and exit status get back to it."""

import argparse
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NoReturn

from sandbox.nvidia.kernel.caller import Caller
from sandbox.nvidia.kernel.codes import Refused
from sandbox.nvidia.kernel.loop import Connection, Request
from sandbox.nvidia.kernel.state import Driver


class Instruction(IntEnum):
    """What native/program.c can be told to do, other than exit."""

    PRINT = -1
    COMPLAIN = -2
    READ_INPUT = -3
    DETACH = -4
    SERVE = -5
    START_SERVER = -6


class Failure(Exception):
    """The program prints this on standard error and exits."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class _Help(Exception):
    pass


class _InputNeeded(Exception):
    pass


class Parser(argparse.ArgumentParser):
    """Ends the program that is being served, where argparse would end the kernel process."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{"allow_abbrev": False, **options})

    def error(self, message: str) -> NoReturn:
        raise Failure(f"{self.prog}: {message}")

    def print_help(self, file: object = None) -> NoReturn:
        raise _Help(self.format_help())


@dataclass(frozen=True)
class Invocation:
    driver: Driver
    request: Request
    args: list[str]

    @property
    def caller(self) -> Caller:
        return self.request.caller

    @property
    def is_detached(self) -> bool:
        return self.request.verb == "run-detached"

    def read_input(self) -> str:
        """All of standard input. The program starts over to fetch it, so call this before any change."""
        if self.request.verb != "run-with-input":
            raise _InputNeeded
        return self.request.args[0]

    def warn(self, message: str) -> None:
        tell(self.request.connection, Instruction.COMPLAIN, message + "\n")


# Returns what it prints before it exits with 0, or None if it keeps running.
Program = Callable[[Invocation], str | None]


def tell(connection: Connection, instruction: Instruction, text: str = "") -> None:
    connection.send(instruction, os.fsencode(text))


def run(programs: Mapping[str, Program], driver: Driver, request: Request) -> None:
    _, name, *args = request.args
    invocation = Invocation(driver, request, args)
    try:
        if name not in programs:
            raise Failure(f"{name}: this program only works under one of the names {', '.join(programs)}")
        output = programs[name](invocation)
    except _InputNeeded:
        tell(request.connection, Instruction.READ_INPUT)
        return
    except _Help as text:
        output = str(text)
    except (Failure, Refused, OSError) as failure:
        invocation.warn(str(failure).replace(str(request.caller.proc / "root"), ""))
        request.connection.send(failure.status if isinstance(failure, Failure) else 1)
        return
    if output is not None:
        tell(request.connection, Instruction.PRINT, output)
        request.connection.send(0)
