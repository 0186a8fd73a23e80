import inspect
import textwrap
from collections.abc import Iterator

import click

from gpufrac.cli import main
from tools.reference.docstrings import required
from tools.reference.markdown import code, prose, table


def commands() -> str:
    root = click.Context(main, info_name="gpufrac", **main.context_settings)
    return "\n\n".join(part for context in _below(root) for part in _section(context))


def _below(parent: click.Context) -> Iterator[click.Context]:
    group = parent.command
    if isinstance(group, click.Group):
        for name in group.list_commands(parent):
            if (command := group.get_command(parent, name)) and not command.hidden:
                context = click.Context(command, parent, name)
                yield from (context, *_below(context))


def _section(context: click.Context) -> Iterator[str]:
    command, path = context.command, _path(context)
    yield f"{'#' * len(path.split())} {path}"
    yield f"```text\n{' '.join([path, *command.collect_usage_pieces(context)])}\n```"
    for text in (required(command.help, path), command.epilog or ""):
        for paragraph in filter(None, inspect.cleandoc(text).partition("\f")[0].split("\n\n")):
            # Click's mark for lines that must not be wrapped.
            _, verbatim, lines = paragraph.partition("\b\n")
            yield f"```text\n{textwrap.dedent(lines)}\n```" if verbatim else prose(paragraph)
    records = (each.get_help_record(context) for each in command.params if isinstance(each, click.Option))
    if rows := [(code(flags), required(text, f"{path} {flags}")) for flags, text in filter(None, records)]:
        yield table(["Option", "Meaning"], rows)


def _path(context: click.Context) -> str:
    return f"{_path(context.parent)} {context.info_name}" if context.parent else str(context.info_name)
