from pathlib import Path

from dra_driver.fraction_config import FractionConfig
from kubelet_plugin.publish.slices import describe_devices
from tests.plugin.builders import machine, offers

PAGE = (Path(__file__).parents[2] / "docs/claims.md").read_text()


def first_column(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    cells = (line.split("|")[1] for line in section.splitlines() if line.startswith("| `"))
    return {name.strip(" `") for cell in cells for name in cell.split(",")}


def test_the_page_lists_exactly_the_published_attributes():
    node = machine()
    offer = offers(node, replicas=2, resource_name="example.com/half", reserved=True)["gpu-0"]
    assert first_column("Choosing a GPU") == set(
        describe_devices(node, offer, None, None, 0)[0]["attributes"]
    )


def test_the_page_lists_exactly_the_fields_of_the_config():
    assert first_column("FractionConfig") == {field.alias for field in FractionConfig.model_fields.values()}
