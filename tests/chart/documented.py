"""The values that docs/setup/platforms.md gives for each kind of cluster."""

import re
from pathlib import Path

import yaml

_PAGE = (Path(__file__).parents[2] / "docs/setup/platforms.md").read_text()

# By the heading of their section.
VALUES = {
    section.partition("\n")[0]: yaml.safe_load(re.search(r"```yaml\n(.*?)```", section, re.DOTALL)[1])
    for section in _PAGE.split("\n## ")[1:]
}
