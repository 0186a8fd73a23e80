import pytest

from dra_driver.errors import GpufracError
from dra_driver.repeating import repeat


def turns(*outcomes):
    remaining = [*outcomes, SystemExit()]

    def work():
        if error := remaining.pop(0):
            raise error

    return work


def test_trouble_is_logged_when_it_changes_or_returns_and_a_bug_ends_the_loop(caplog):
    away = GpufracError("away")
    with pytest.raises(KeyError):
        repeat(turns(away, away, OSError("full"), None, OSError("full"), KeyError("bug")), 0)
    assert caplog.messages == ["away", "full", "full"]


def test_a_bug_that_is_survived_is_logged_with_its_traceback(caplog):
    with pytest.raises(SystemExit):
        repeat(turns(TypeError("bug"), TypeError("bug"), GpufracError("away")), 0, survive_bugs=True)
    assert [(each.message, bool(each.exc_info)) for each in caplog.records] == [
        ("bug", True),
        ("away", False),
    ]
