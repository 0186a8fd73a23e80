"""The wheel at work, away from the checkout."""

import json
import platform
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from sandbox import chart, programs
from sandbox.settings import default_cache

# One process, since starting one for each command would take most of these tests' time.
EVERY_HELP = """
import json, sys
import click
from click.testing import CliRunner
from gpufrac.cli import main

def helps(command, words):
    yield " ".join(words), CliRunner().invoke(main, [*words, "--help"], catch_exceptions=False).output
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from helps(command.get_command(context, name), [*words, name])

found = dict(helps(main, []))
print(json.dumps([found, [getattr(module, "__file__", None) for module in list(sys.modules.values())]]))
"""

COMPILE = """
from pathlib import Path
from kubelet_plugin.hook.program import install_hook
from sandbox import nvidia, workload

install_hook(Path("hook").absolute())
nvidia.install(Path("driver"), nvidia.DriverSpec(nvidia.parse_gpus("h100=1")), Path("cache"))
workload.build_gpu_alloc(Path("cache")).rename("gpu-alloc")
"""


def asset(installed, name):
    code = f"from dra_driver import assets; print(assets.folder({name!r}))"
    folder = Path(installed.run("python", "-c", code).strip())
    assert folder.is_relative_to(installed.packages)
    return folder


@pytest.mark.parametrize("program", ["gpufrac", "kubectl-gpufrac"])
def test_the_programs_tell_the_version(installed, checkout, program):
    version = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["version"]
    assert installed.run(program, "--version") == f"gpufrac, version {version}\n"


def test_every_command_has_its_help(installed, checkout):
    helps, modules = json.loads(installed.run("python", "-c", EVERY_HELP))
    commands = {path.stem for path in checkout.glob("gpufrac/commands/[!_]*.py")}
    assert set(helps) >= {*commands, "sandbox up"}
    assert [words for words, text in helps.items() if not text.startswith("Usage:")] == []
    assert str(installed.packages / "gpufrac/cli.py") in modules


def test_it_translates_a_packaged_example(installed):
    example = asset(installed, "examples") / "kai/development-job.yaml"
    printed = installed.run("gpufrac", "translate", example, "--gpu-memory=80000Mi", "--output=json")
    template, pod = json.loads(printed)["items"]
    assert pod["spec"]["resourceClaims"][0]["resourceClaimTemplateName"] == template["metadata"]["name"]
    assert "40000Mi" in json.dumps(template["spec"])


def test_the_packaged_chart_renders_as_the_checkouts_does(installed):
    default_cache().mkdir(parents=True, exist_ok=True)
    helm = programs.conda_prefix(default_cache(), [programs.HELM], lambda: None) / "bin/helm"

    def render(folder):
        options = ["--kube-version=1.34.3", "--namespace=elsewhere", "--set=image.repository=example.com/a"]
        return subprocess.check_output([helm, "template", "release", folder, *options], text=True)

    rendered = render(asset(installed, "charts") / "gpufrac")
    assert "kind: DeviceClass" in rendered
    assert rendered == render(chart.folder())


@pytest.mark.skipif(platform.system() != "Linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_the_hook_and_the_simulator_compile_from_the_packaged_sources(installed):
    installed.run("python", "-c", COMPILE)
    libraries = "driver/usr/lib/x86_64-linux-gnu"
    for name in (
        "hook",
        "gpu-alloc",
        "driver/usr/bin/nvidia-smi",
        f"{libraries}/libcuda.so.1",
        f"{libraries}/libnvidia-ml.so.1",
    ):
        assert (installed.prefix / name).read_bytes().startswith(b"\x7fELF"), name
