"""Redraws docs/status.svg from real pods. Run it inside an idle sandbox, as CONTRIBUTING.md shows."""

import io
import json
import os
import re
import subprocess
from pathlib import Path

from rich.console import CONSOLE_SVG_FORMAT, Console  # type: ignore[attr-defined]
from rich.terminal_theme import MONOKAI
from rich.text import Text

from sandbox.workload import IMAGE

WIDTH = 88
# Name, request, limit and mode.
PODS = [
    ("llm-server", "40Gi", "40Gi", "sm-sharing"),
    ("embeddings", "16Gi", "16Gi", "sm-sharing"),
    ("reranker", "8Gi", "8Gi", "sm-sharing"),
    ("notebook-one", "10Gi", "40Gi", "time-slicing"),
    ("notebook-two", "20Gi", "40Gi", "time-slicing"),
    ("fine-tune", "60Gi", "60Gi", "time-slicing"),
]


def kubectl(*args: str, stdin: str | None = None) -> None:
    subprocess.run(["kubectl", *args], input=stdin, text=True, check=True)


def manifest(name: str, request: str, limit: str, mode: str) -> dict[str, object]:
    values = {"memory.request": request, "memory.limit": limit, "compute.mode": mode}
    annotations = {f"nvidia.com/container.main.gpu-{key}": value for key, value in values.items()}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": annotations},
        "spec": {"containers": [{"name": "main", "image": IMAGE}], "terminationGracePeriodSeconds": 1},
    }


def as_svg(output: str) -> str:
    console = Console(record=True, width=WIDTH, file=io.StringIO())
    console.print(Text.from_ansi(output.rstrip()))
    # rich's template would load a font from another host, and names its own site.
    template = re.sub(r"\s*@font-face {{.*?}}|\s*<!--.*?-->", "", CONSOLE_SVG_FORMAT, flags=re.DOTALL)
    template = template.replace("Fira Code", "Menlo, Consolas, DejaVu Sans Mono")
    return console.export_svg(title="gpufrac status", theme=MONOKAI, code_format=template, unique_id="status")


def main() -> None:
    names = [f"pod/{name}" for name, *_ in PODS]
    try:
        for pod in PODS:
            kubectl("create", "-f", "-", stdin=json.dumps(manifest(*pod)))
        kubectl("wait", "--for=condition=Ready", "--timeout=180s", *names)
        colour = {"FORCE_COLOR": "1", "NO_COLOR": "", "TERM": "xterm", "COLUMNS": str(WIDTH)}
        output = subprocess.check_output(["gpufrac", "status"], env=os.environ | colour, text=True)
    finally:
        kubectl("delete", "--ignore-not-found", *names)
    (Path(__file__).parents[1] / "docs/status.svg").write_text(as_svg(output))


if __name__ == "__main__":
    main()
