"""Certificates renew themselves, and whatever is served is always trusted."""

import base64
from datetime import UTC, datetime, timedelta

import pytest

from controller.serving.certificates import LIFETIME, OVERLAP, RENEW_BEFORE, issue, renewed
from controller.serving.tls import SECRETS, SharedSecret
from dra_driver.errors import GpufracError
from tests.controller.fake_api import FakeApi, catch_up

HOST = "gpufrac-controller.gpufrac.svc"
START = datetime(2030, 1, 1, tzinfo=UTC)


def test_a_new_ca_is_trusted_well_before_its_certificate_is_served():
    first = renewed({}, HOST, START)
    due = START + LIFETIME - RENEW_BEFORE + timedelta(seconds=1)
    assert renewed(first.files(), HOST, due - timedelta(days=1)) == first

    second = renewed(first.files(), HOST, due)
    assert second.ca_bundle == second.newest.ca + first.newest.ca
    assert second.serving(due) == first.newest
    assert second.serving(due + OVERLAP) == second.newest != first.newest
    assert renewed(second.files(), HOST, due + OVERLAP) == second
    assert renewed(second.files(), HOST, START + LIFETIME).ca_bundle == second.newest.ca


@pytest.mark.parametrize("fault", ["expired", "renamed", "garbage", "ca.crt", "tls.key"])
def test_an_unusable_certificate_is_replaced_at_once(fault):
    files = renewed({}, "other.svc" if fault == "renamed" else HOST, START).files()
    now = START + LIFETIME if fault == "expired" else START
    stranger = issue(HOST, START)
    files |= {
        "garbage": {"tls.crt": b"junk"},
        "ca.crt": {"ca.crt": stranger.ca},
        "tls.key": {"tls.key": stranger.key},
    }.get(fault, {})
    keyring = renewed(files, HOST, now)
    assert keyring.previous is None
    assert keyring.serving(now).certificate != files["tls.crt"]
    assert keyring.serving(now).serves(HOST, now)


def test_replicas_that_start_together_agree_on_one_certificate():
    api, path = FakeApi(), SECRETS.path("gpufrac", "tls")
    replicas = [SharedSecret(api, "gpufrac", "tls", HOST) for _ in range(2)]
    with pytest.raises(GpufracError, match="gpufrac/tls is missing"):
        replicas[0].credentials()
    api.put(path, {"type": "Opaque"})
    catch_up(*(replica.watcher for replica in replicas))
    first, second = (replica.credentials() for replica in replicas)
    assert first == second
    assert first.ca_bundle == base64.b64decode(api.find(path)["data"]["ca.crt"])
    assert api.writes == [path]
