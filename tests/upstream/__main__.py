"""Checks gpufrac against the Go libraries of newer Kubernetes releases, for `make test-upstream`.

The checks are in files named check_*.py, which pytest does not find by itself. Arguments go to pytest.
"""

import subprocess
import sys
from pathlib import Path
from shutil import which

import pytest

from tests.upstream.releases import RELEASES, build


def main():
    if not which("go"):
        sys.exit("These checks need Go 1.26 or later. Install it, put `go` on the PATH, and run them again.")
    for release in RELEASES:
        print(
            f"Building with the libraries of Kubernetes {release}. The first time takes minutes.", flush=True
        )
        try:
            build(release)
        except subprocess.CalledProcessError:
            sys.exit("Go could not build it, and says why above. It must be able to download its modules.")
    options = ["-o", "python_files=check_*.py", "-p", "tests.upstream.fixtures"]
    sys.exit(pytest.main([*options, str(Path(__file__).parent), *sys.argv[1:]]))


main()
