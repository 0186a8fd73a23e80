from types import SimpleNamespace

import pytest

from dra_driver import leases
from dra_driver.approvals import Ledger
from dra_driver.kube import ApiError


@pytest.fixture(autouse=True)
def no_patience(monkeypatch):
    monkeypatch.setattr(leases, "_PATIENCE_SECONDS", 0)


def test_a_question_behind_a_stuck_write_fails_and_is_not_answered_later():
    batcher, batches = leases.Batcher(), []

    def answer_all(questions):
        batches.append(questions)
        return questions

    with batcher.turn(), pytest.raises(ApiError, match="still waiting"):
        batcher.ask("late", answer_all)
    assert batcher.ask("next", answer_all) == "next"
    assert batches == [["next"]]


def test_a_lease_that_keeps_changing_is_given_up():
    def create(path, body):
        raise ApiError(409, "exists")

    store = leases.LedgerLeases(SimpleNamespace(create=create), "gpufrac", "test", "ledger")
    with pytest.raises(ApiError, match="Lease busy keeps changing"):
        store.update("busy", None, lambda lease: (Ledger(), None), {})
