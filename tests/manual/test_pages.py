"""What holds for the manual without a cluster. `make docs` checks the links within the site."""

import re
import tomllib

import pytest
import yaml

from controller.translation import keys
from sandbox import chart
from tests.manual.pages import DOCS, ROOT, TASKS, Command, File, blocks, steps
from tools.reference.pages import FOLDER, MARKED, PARTS, refreshed

PAGES = sorted(DOCS.rglob("*.md"))
OUTSIDE = sorted(ROOT.glob("*.md"))


def test_the_reference_is_fresh():
    pages = {page.name: page.read_text() for page in FOLDER.glob("*.md")}
    assert [name for name, text in pages.items() if refreshed(text) != text] == [], "run: make reference"
    assert sorted(part[2] for text in pages.values() for part in MARKED.finditer(text)) == sorted(PARTS)


def test_the_reference_has_each_fraction_annotation_once():
    listed = re.findall(r"^\| `(.+?)` ", PARTS["annotations"](), re.MULTILINE)
    fields = (keys.REQUEST, keys.LIMIT, keys.MODE, keys.CONTAINER_PORTION_LIMIT)
    every = [*keys.POD_KEYS, *(keys.container_key("CONTAINER", field) for field in fields)]
    assert sorted(filter(keys.is_fraction_key, listed)) == sorted(every)


def test_the_navigation_has_every_page():
    navigation = str(tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"])
    assert sorted(DOCS / name for name in re.findall(r"[\w/-]+\.md", navigation)) == PAGES


@pytest.mark.parametrize("page", OUTSIDE + PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_named_files_exist(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)\s:]+)\)", text)):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)$", path.read_text() if anchor else "", flags=re.MULTILINE)
        anchors = {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
        assert not anchor or anchor in anchors, f"{target}#{anchor}"
    named = re.findall(r"`((?:examples|manifests|monitoring|charts|tests)/[\w./-]+)`", text)
    assert [each for each in named if not (ROOT / each).exists()] == []


def test_each_chart_value_that_a_page_names_exists():
    values = yaml.safe_load((chart.folder() / "values.yaml").read_text())
    sections = "|".join(name for name, value in values.items() if isinstance(value, dict))
    named = {each for page in PAGES for each in re.findall(rf"`({sections})\.(\w+)[`:]", page.read_text())}
    assert named
    assert {(part, key) for part, key in named if key not in values[part]} == set()


@pytest.mark.parametrize("page", ["tutorial.md", *TASKS])
def test_nothing_in_a_walkthrough_escapes_its_cluster_test(page):
    files = [step.name for step in steps(page) if isinstance(step, File)]
    lines = " ".join(step.line for step in steps(page) if isinstance(step, Command))
    languages = [language for language, _ in blocks(page)]
    assert set(languages) <= {"console", "yaml"}
    assert languages.count("yaml") == len(files)
    assert [name for name in files if name not in lines] == []


@pytest.mark.parametrize(
    ("shown", "status", "output", "agrees"),
    [
        ("a   b\nc ... e\n", 0, "x\na b c\nd e f", True),
        ("a\nc\n", 0, "a b c", False),
        ("c ... a\n", 0, "a b c", False),
        ("1.5\n", 0, "125", False),
        ("", 1, "", False),
        ("Error: no\n", 1, "Error: no", True),
        ("Error: no\n", 0, "Error: no", False),
    ],
)
def test_a_command_must_end_and_print_as_the_page_shows(shown, status, output, agrees):
    assert Command("", shown).agrees_with(status, output) is agrees
