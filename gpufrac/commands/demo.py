import io
import sys

import click

from dra_driver.errors import GpufracError
from gpufrac.commands.sandbox import runtime_bin_option, toolkit_bin_option
from sandbox.host import why_unsupported


@click.command()
@toolkit_bin_option
@runtime_bin_option
def command(toolkit_bin: str | None = None, runtime_bin: str | None = None) -> None:
    """See gpufrac work, on simulated GPUs.

    It runs the examples in a real one-node cluster and shows what happens. The cluster is removed at the end,
    and on Ctrl-C.

    It needs root on x86-64 Linux, and no GPU, Docker or virtual machine. The first run downloads about 250
    MB.

    \b
    Example:
      sudo gpufrac demo
    """
    if reason := why_unsupported():
        raise GpufracError(f"The demo runs in a sandbox, which cannot start here. {reason}")
    from gpufrac.demo.show import run_demo

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every locale has the characters of the bars.
    sys.exit(run_demo(toolkit_bin, runtime_bin))
