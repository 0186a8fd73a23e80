"""Fills in the installed webhook configurations from the webhooks that this process serves.

It never creates one, so an uninstall leaves none behind.
"""

import base64
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from controller.serving.path_tokens import PathTokens, paths_in, token_in
from controller.serving.review import TIMEOUT_SECONDS, Kind, Webhook
from dra_driver.kube import ApiError, Json, Kube, Resource
from dra_driver.names import DRIVER
from dra_driver.watching import Watcher

log = logging.getLogger(__name__)

# Configurations are called in name order, and this one has to come before Kueue's and KAI's.
CONFIGURATION = "fractions-gpufrac"
# How long another writer's version is left in force. In a rolling update, that is the new replica's.
PATIENCE_SECONDS = 60.0


@dataclass(frozen=True)
class Service:
    namespace: str
    name: str

    @property
    def host(self) -> str:
        return f"{self.name}.{self.namespace}.svc"


def entry(webhook: Webhook, service: Service, ca_bundle: str | None, token: str = "") -> Json:
    """With every default spelt out, so that it equals what the API server stores."""
    path = f"{webhook.path}/{token}" if token and webhook.side_effects else webhook.path
    target = {"namespace": service.namespace, "name": service.name, "path": path, "port": 443}
    return {
        "name": f"{webhook.name}.{DRIVER}",
        "admissionReviewVersions": ["v1"],
        "clientConfig": {"service": target} | ({"caBundle": ca_bundle} if ca_bundle else {}),
        "rules": [
            {
                "apiGroups": [rule.group],
                "apiVersions": list(rule.versions),
                "resources": list(rule.resources),
                "operations": list(rule.operations),
                "scope": "*",
            }
            for rule in webhook.rules
        ],
        "matchConditions": [{"name": name, "expression": cel} for name, cel in webhook.conditions().items()],
        "matchPolicy": "Equivalent",
        "namespaceSelector": {},
        "objectSelector": {},
        "failurePolicy": "Fail",
        "sideEffects": "NoneOnDryRun" if webhook.side_effects else "None",
        "timeoutSeconds": TIMEOUT_SECONDS,
        **({"reinvocationPolicy": "Never"} if webhook.kind is Kind.MUTATING else {}),
        **webhook.overrides,
    }


class Registration:
    """Keeps the configuration of one kind.

    What this replica wants is written at once when it starts and whenever that changes, as is an emptied
    configuration. Anyone else's edit is undone only after PATIENCE_SECONDS, so that two replicas which
    disagree take slow turns.
    """

    def __init__(self, kube: Kube, kind: Kind, service: Service, webhooks: Sequence[Webhook]) -> None:
        self._resource = Resource("admissionregistration.k8s.io/v1", kind.value)
        self.tokens = PathTokens(quiet_seconds=PATIENCE_SECONDS * 1.25)
        self.watcher: Watcher[Json] = Watcher(
            kube,
            self._resource.path(),
            dict,
            self.tokens.configuration_changed,
            fieldSelector=f"metadata.name={CONFIGURATION}",
        )
        self._title = f"{kind.name.title()}WebhookConfiguration {CONFIGURATION}"
        self.problem: str | None = f"{self._title} is not filled in yet"
        self._kube = kube
        self._service = service
        self._webhooks = [webhook for webhook in webhooks if webhook.kind is kind]
        # Without the token, which any replica may change.
        self._wanted: list[Json] | None = None
        # `_wanted` as it was stored: some platforms add selectors of their own to every write.
        self._stored_as: list[Json] | None = None
        self._agreed_at = 0.0
        self._disturbed_at = 0.0

    def reconcile(self, ca_bundle: bytes | None, now: float) -> None:
        """`ca_bundle` None leaves it to an injector. Raises ApiError."""
        configuration = self.watcher.get(CONFIGURATION)
        if configuration is None:
            self.problem = f"{self._title} is missing: install gpufrac again"
            return
        stored = configuration.get("webhooks") or []
        injected = next(filter(None, (each["clientConfig"].get("caBundle") for each in stored)), None)
        bundle = base64.b64encode(ca_bundle).decode() if ca_bundle else injected

        def entries(token: str) -> list[Json]:
            return [entry(webhook, self._service, bundle, token) for webhook in self._webhooks]

        token = token_in(paths_in(configuration))
        plain, wanted = entries(""), entries(token)
        agrees = stored == wanted or (plain, stored) == (self._wanted, self._stored_as)
        if self._wanted is None or stored not in (wanted, self._stored_as):
            self._disturbed_at = now
        if not agrees and stored and plain == self._wanted and now - self._agreed_at < PATIENCE_SECONDS:
            served = all(each["clientConfig"] in [w["clientConfig"] for w in wanted] for each in stored)
            self.problem = None if served else f"{self._title} is set for another version or certificate"
            return
        has_side_effects = any(webhook.side_effects for webhook in self._webhooks)
        if has_side_effects and (not stored or self.tokens.is_due(token, now - self._disturbed_at, now)):
            wanted, agrees = entries(self.tokens.new(now)), False
        if not agrees:
            try:
                written = self._kube.replace(
                    self._resource.path(name=CONFIGURATION), {**configuration, "webhooks": wanted}
                )
            except ApiError as error:
                if error.status in (404, 409):
                    return  # The watch is behind.
                raise
            log.log(logging.DEBUG if plain == self._wanted else logging.INFO, "filled in %s", self._title)
            stored = written.get("webhooks") or []
        self._wanted, self._stored_as, self._agreed_at = plain, stored, now
        self.problem = (
            None if bundle or not wanted else f"{self._title} waits for its caBundle to be injected"
        )
