"""The built file's launcher, around a stand-in for the check, so that nothing has to be downloaded."""

import shutil
import subprocess
import sys
import zipapp

import pytest

from tools.node_check import launcher

pytestmark = pytest.mark.skipif(
    "{}.{}".format(*sys.version_info) not in launcher.PYTHONS or sys.platform != "linux",
    reason="the built file does not run on this Python",
)


def launch(tmp_path, body, *arguments, report_module=""):
    """The result, and the reports that it wrote."""
    package = tmp_path / "tree" / launcher.LIBRARY / "gpufrac"
    modules = {
        "commands/nodecheck.py": f"import os, subprocess, sys\ndef command(prog_name):\n    {body}",
        "nodecheck/report.py": report_module,
    }
    for name, source in modules.items():
        (package / name).parent.mkdir(parents=True)
        (package / name).write_text(source)
    (package / "__init__.py").touch()
    shutil.copy(launcher.__file__, tmp_path / "tree/__main__.py")
    zipapp.create_archive(tmp_path / "tree", tmp_path / "check")
    (scratch := tmp_path / "scratch").mkdir()
    line = [sys.executable, "check", *arguments]
    done = subprocess.run(line, cwd=tmp_path, env={"TMPDIR": str(scratch)}, capture_output=True, text=True)
    assert (done.stderr, list(scratch.iterdir())) == ("", [])
    return done, [path.read_text() for path in tmp_path.glob("gpufrac-node-check-*.txt")]


def test_the_checks_own_children_import_from_the_file_and_its_status_is_passed_on(tmp_path):
    child = "[sys.executable, '-P', '-c', 'import gpufrac; print(gpufrac.__file__)']"
    done, reports = launch(tmp_path, f"subprocess.run({child}); sys.exit(int(sys.argv[1]))", "1")
    assert (done.returncode, reports) == (1, [])
    assert done.stdout.startswith(f"{tmp_path}/scratch/gpufrac-node-check-")


@pytest.mark.parametrize(
    ("body", "report_module", "words"),
    [
        ("os.kill(os.getpid(), 9)", "", "signal 9 ended it"),
        ("pass", "import absent", "No module named 'absent'"),
    ],
)
def test_a_check_that_dies_or_does_not_load_still_leaves_a_report(tmp_path, body, report_module, words):
    done, (report,) = launch(tmp_path, body, report_module=report_module)
    assert done.returncode == launcher.UNKNOWN
    assert words in report
