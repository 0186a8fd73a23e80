import json
import shutil

import pytest
from click.testing import CliRunner

from dra_driver.policy import PolicyError, PolicyFile, load_policy
from gpufrac.cli import main
from tests.policy.samples import EXAMPLES, HEADER, ROOT, own, parse, plugin


def test_a_configmaps_update_is_seen_once(tmp_path):
    def publish(version, text):
        (tmp_path / version).mkdir()
        (tmp_path / version / "policy").write_text(text)
        (tmp_path / "..new").symlink_to(version)
        (tmp_path / "..new").rename(tmp_path / "..data")

    publish("..1", own("tier: a"))
    (tmp_path / "policy").symlink_to("..data/policy")
    file = PolicyFile(tmp_path / "policy")
    assert (file.poll().tiers, file.poll()) == ({"a"}, None)
    publish("..2", own("tier: b"))
    shutil.rmtree(tmp_path / "..1")
    assert (file.poll().tiers, file.poll()) == ({"b"}, None)
    publish("..3", own("tier: b"))
    assert file.poll() is None


def test_each_bad_content_is_reported_once_and_recovery_is_seen(tmp_path):
    path, good = tmp_path / "policy", own("tier: a")
    path.write_text(good)
    file = PolicyFile(path)
    assert file.poll() == parse(good)
    for content, message in [
        (None, "cannot be read"),
        (b"", "is empty"),
        (HEADER.encode(), "rules is missing"),
        (f"{HEADER}rules:\n".encode(), "rules is empty"),
        (b"\xff", "not UTF-8"),
        (b"#" * (2**20 + 1), "larger than the limit of 1Mi"),
    ]:
        path.unlink() if content is None else path.write_bytes(content)
        with pytest.raises(PolicyError, match=message):
            file.poll()
        assert (file.poll(), file.text) == (None, good)
    path.write_text(good)
    assert file.poll() == parse(good)


def run(*arguments, stdin=None):
    return CliRunner().invoke(main, ["policy", *arguments], input=stdin)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_check_describes_each_rule_of_an_example(path):
    result = run("check", str(path))
    assert result.exit_code == 0
    assert result.stdout.count("Line ") == len(load_policy(path).rules) > 0


def test_check_says_what_a_file_means():
    text = plugin("replicas: 3, devices: [1], rename: gpu-light", method="mps") + "flags: {}"
    assert "1/3 of the memory and, under sm-sharing, 33% of the SMs" in run("check", "-", stdin=text).stdout
    name = "nvidia.com/gpu-light"
    assert json.loads(run("check", "-", "-o", "json", stdin=text).stdout) == {
        "rules": [{"match": {"index": [1]}, "modes": ["sm-sharing"], "replicas": 3, "resourceName": name}],
        "tiers": {},
        "resources": {
            name: {
                "mode": "sm-sharing",
                "failRequestsGreaterThanOne": True,
                "class": "fraction-slot-light-758121f0",
            }
        },
        "ignored": ["flags"],
    }


def test_check_fails_with_the_line_and_the_fix():
    result = run("check", "-", stdin=own("teir: a"))
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr == "Error: <stdin>:4: a rule has no key 'teir': did you mean tier?\n"


def test_schema_prints_the_published_file():
    assert run("schema").stdout == (ROOT / "docs/policy.schema.json").read_text()
