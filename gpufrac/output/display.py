"""Puts a view on the screen, once or for as long as the user watches."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import click
from rich.console import Console
from rich.live import Live

from dra_driver.kube import ApiError, Json
from gpufrac.kubectl import INTERRUPTED, make_console, print_json
from gpufrac.output.layout import Line, paragraph, renderable

T = TypeVar("T")

_REFRESH_SECONDS = 2
# A watcher of a large cluster keeps the API server busy for at most a fifth of the time.
_REST_FACTOR = 4


def show(
    read: Callable[[], T],
    draw: Callable[[T, Console], Iterable[Line]],
    as_json: Callable[[T], Json],
    *,
    output: str,
    watch: bool = False,
) -> None:
    """While watching, a terminal is redrawn in place, and anything else gets each new view after the last."""
    console = make_console()

    def emit(value: T) -> None:
        if output == "json":
            print_json(as_json(value))
        else:
            console.print(renderable(draw(value, console)), crop=False)

    value = read()
    if not watch:
        emit(value)
        return
    try:
        if console.is_terminal and output != "json":
            _redraw(console, value, read, draw)
        emit(value)
        last: Json | str = as_json(value)
        for reading in _readings(read):
            now = str(reading) if isinstance(reading, ApiError) else as_json(reading)
            if now != last and isinstance(reading, ApiError):
                click.echo(f"Warning: {reading}", err=True)
            elif now != last and not isinstance(reading, ApiError):
                emit(reading)
            last = now
    except KeyboardInterrupt:
        raise click.exceptions.Exit(INTERRUPTED) from None


def _redraw(
    console: Console, value: T, read: Callable[[], T], draw: Callable[[T, Console], Iterable[Line]]
) -> None:
    with Live(renderable(draw(value, console)), console=console, auto_refresh=False) as live:
        for reading in _readings(read):
            if isinstance(reading, ApiError):
                warning = list(paragraph("Out of date: ", str(reading), console.width, "bold red"))
            else:
                value, warning = reading, []
            live.update(renderable([*warning, *draw(value, console)]), refresh=True)


def _readings(read: Callable[[], T]) -> Iterator[T | ApiError]:
    """Never ends: an API server that is away for a while must not end a watch."""
    took = 0.0
    while True:
        time.sleep(max(_REFRESH_SECONDS, took * _REST_FACTOR))
        started = time.monotonic()
        try:
            reading: T | ApiError = read()
            took = time.monotonic() - started
        except ApiError as error:
            reading = error
        yield reading
