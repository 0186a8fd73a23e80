"""The finalizer that the controller adds to claims which were allocated without it."""

import pytest

from controller.guard.finalizer import protect
from controller.guard.rules import FINALIZER, read_claim
from dra_driver.kube import ApiError
from tests.controller.fake_api import FakeApi, allocation, claim_path

ALLOCATED = allocation(("gpu-0", "time-slicing"))
IN_USE = ALLOCATED | {"reservedFor": [{"resource": "pods", "name": "user", "uid": "1"}]}


class Api(FakeApi):
    def patch(self, path, body):
        stored = self.find(path)
        return self.replace(path, stored | {"metadata": stored["metadata"] | body["metadata"]})

    def claim(self, name, status=IN_USE, **metadata):
        return read_claim(self.put(claim_path(name), {"metadata": metadata, "status": status}))

    def finalizers(self, name):
        return self.find(claim_path(name))["metadata"].get("finalizers")


def test_only_a_claim_in_use_gains_it_and_only_once():
    api = Api()
    watched = [
        api.claim("bare", finalizers=["example.com/other"]),
        api.claim("protected", finalizers=[FINALIZER]),
        api.claim("unused", ALLOCATED),
        api.claim("going", deletionTimestamp="2026-01-01T00:00:00Z"),
    ]
    protect(api, watched)
    protect(api, watched)
    assert api.writes == [claim_path("bare")]
    assert api.finalizers("bare") == ["example.com/other", FINALIZER]


def test_a_claim_that_is_released_meanwhile_does_not_gain_it():
    api = Api()
    watched = [api.claim("racing")]
    api.before_write = lambda: api.claim("racing", {})
    protect(api, watched)
    assert api.finalizers("racing") is None


def test_one_failure_does_not_hold_up_the_other_claims():
    api = Api()
    watched = [api.claim("first"), api.claim("second")]

    def fail_once():
        api.before_write = lambda: None
        raise ApiError(500, "etcd is away")

    api.before_write = fail_once
    with pytest.raises(ApiError, match="etcd is away"):
        protect(api, watched)
    assert [api.finalizers(name) for name in ("first", "second")] == [None, [FINALIZER]]
