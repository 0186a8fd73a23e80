"""A webhook that only adds preferences, and so lets an object through whatever goes wrong."""

import logging
from collections.abc import Callable, Mapping

from controller.serving.json_patch import patch_between
from controller.serving.review import Kind, Review, Rule, Verdict, Webhook
from dra_driver.kube import ApiError, Json

log = logging.getLogger(__name__)

_FAILS_OPEN = {"failurePolicy": "Ignore", "timeoutSeconds": 2}


def preferring_webhook(
    name: str,
    rule: Rule,
    conditions: Callable[[], Mapping[str, str]],
    edited: Callable[[Review], Json],
    scope: Json,
) -> Webhook:
    """`scope` has the fields that keep a webhook to the namespaces that gpufrac may change."""

    def handle(review: Review) -> Verdict:
        try:
            return Verdict(patch=patch_between(review.object, edited(review)))
        except Exception as error:  # The object has not been validated yet, and may be another driver's.
            level = logging.INFO if isinstance(error, ApiError) else logging.WARNING
            log.log(level, "a %s in %s gets no preference: %r", review.kind.kind, review.namespace, error)
            return Verdict()

    return Webhook(name, Kind.MUTATING, [rule], conditions, handle, overrides=scope | _FAILS_OPEN)
