"""Puts the controller's parts together, and runs them until SIGTERM."""

import asyncio
import contextlib
import logging
import signal
import ssl
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from functools import partial

from aiohttp import web

from controller.advice.webhook import server_advice
from controller.budget.webhook import budgets
from controller.cluster.feature_gates import PROBE_SECONDS, CapacityGate
from controller.cluster.gpus import Inventory
from controller.cluster.leader import RENEW_SECONDS, Leader
from controller.cluster.policy import PolicyKeeper
from controller.cluster.staleness import Staleness
from controller.component import Chore, Part, Settings, Shared
from controller.guard.webhook import mode_guard
from controller.reasons.part import waiting_reasons
from controller.resize.part import resizing
from controller.room.part import making_room
from controller.serving.registration import Registration, Service
from controller.serving.review import TIMEOUT_SECONDS, Kind, Webhook
from controller.serving.server import Callers, admission_app, status_app
from controller.serving.tls import Credentials, ServerTls, SharedSecret, read_file, read_files
from controller.tiers.webhook import reserved_tiers
from controller.translation.live.webhooks import translation
from controller.usage.part import usage
from controller.validation.webhook import claim_validation
from dra_driver.errors import GpufracError
from dra_driver.kube import Kube
from dra_driver.repeating import repeat
from dra_driver.watching import start_together

log = logging.getLogger(__name__)

# Allocations are checked in this order. Tiers and holds come before budgets, which record what they approve.
PARTS: Sequence[Callable[[Shared], Part]] = (
    claim_validation,
    reserved_tiers,
    making_room,
    budgets,
    translation,
    server_advice,
    usage,
    waiting_reasons,
    resizing,
)

_POLL_SECONDS = 0.05
# Replicas are few, and admission waits for them, so they list before most nodes do.
_SPREAD_SECONDS = 0.5


class Doorway:
    """What lets the API server reach the webhooks: a certificate, and the configurations that trust it."""

    def __init__(self, kube: Kube, settings: Settings, webhooks: Sequence[Webhook]) -> None:
        service = Service(settings.namespace, settings.service)
        self.tls = ServerTls()
        self._tls_problem = "no serving certificate yet"
        self._registrations = [Registration(kube, kind, service, webhooks) for kind in Kind]
        watchers = [registration.watcher for registration in self._registrations]
        self.callers = Callers(self._is_named, settings.client_name)
        self._client_ca_file = settings.client_ca_file
        self._credentials: Callable[[], Credentials]
        if settings.tls_cert_file and settings.tls_key_file:
            self._credentials = partial(read_files, settings.tls_cert_file, settings.tls_key_file)
            self._load()
        else:
            secret = SharedSecret(kube, service.namespace, f"{service.name}-tls", service.host)
            self._credentials = secret.credentials
            watchers.append(secret.watcher)
        self.part = Part(watchers=watchers, chores=[Chore(self._refresh, every_seconds=1)])

    def problem(self) -> str | None:
        if self.tls.loaded is None:
            return self._tls_problem
        return next(filter(None, (registration.problem for registration in self._registrations)), None)

    def _is_named(self, path: str) -> bool:
        return any(registration.tokens.is_named(path) for registration in self._registrations)

    def _load(self) -> None:
        client_ca = read_file(self._client_ca_file) if self._client_ca_file else None
        self.tls.load(replace(self._credentials(), client_ca=client_ca))

    def _refresh(self) -> None:
        try:
            self._load()
        except GpufracError as error:
            self._tls_problem = str(error)
            raise
        finally:
            if self.tls.loaded:
                for registration in self._registrations:
                    registration.reconcile(self.tls.loaded.ca_bundle, time.monotonic())


def guarded_parts(shared: Shared) -> list[Part]:
    """PARTS, and the mode guard, which has the last word on an allocation."""
    parts = [make(shared) for make in PARTS]
    return [mode_guard(shared, [check for part in parts for check in part.allocation_checks]), *parts]


async def serve(kube: Kube, settings: Settings) -> None:
    gate = CapacityGate(kube, settings.namespace)
    shared = Shared(settings, kube, Inventory(kube), PolicyKeeper(kube, settings.policy), gate)
    parts = [Part(watchers=[shared.inventory.watcher]), *guarded_parts(shared)]
    parts.append(Part(watchers=[shared.policy.watcher], chores=[Chore(shared.policy.tick, every_seconds=1)]))
    parts.append(Part(watchers=[gate.watcher], chores=[Chore(gate.probe, PROBE_SECONDS, gate.wake)]))
    leader = shared.leader
    parts.append(Part(watchers=[leader.watcher], chores=[Chore(leader.tick, RENEW_SECONDS, leader.wake)]))
    webhooks = [webhook for part in parts for webhook in part.webhooks]
    doorway = Doorway(kube, settings, webhooks)
    parts.append(doorway.part)
    watchers = [watcher for part in parts for watcher in part.watchers]
    staleness = Staleness(watchers)
    parts.append(Part(chores=[Chore(staleness.tick, every_seconds=1)]))

    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    listening = False

    def not_ready() -> str | None:
        if stopping.is_set():
            return "stopping"
        if not listening:
            return "reading the cluster; if this lasts, the log says why"
        return staleness.problem or doorway.problem()

    status = status_app(not_ready, [text for part in parts for text in part.metrics])
    async with _listen(status, settings.bind_address, settings.status_port):
        start_together(watchers, _SPREAD_SECONDS)
        while not all(watcher.synced.is_set() for watcher in watchers):
            if stopping.is_set():
                return
            await asyncio.sleep(_POLL_SECONDS)
        # The webhooks' conditions depend on it. If this fails, the chore tries again and says why.
        with contextlib.suppress(GpufracError):
            await asyncio.to_thread(gate.probe)
        admission = admission_app(webhooks, stopping.is_set, staleness.note_review, doorway.callers)
        async with _listen(admission, settings.bind_address, settings.port, doorway.tls.context):
            listening = True
            for chore in (chore for part in parts for chore in part.chores):
                # A bug that one tenant's object sets off would otherwise end every replica.
                loop = partial(repeat, chore.run, chore.every_seconds, chore.wake, survive_bugs=True)
                threading.Thread(target=loop, daemon=True).start()
            log.info("serving admission on port %d", settings.port)
            await stopping.wait()
            # Requests keep coming until the Service's endpoints have caught up.
            log.info("stopping in %g s", settings.drain_seconds)
            stepping_down = asyncio.to_thread(_step_down, leader, parts)
            await asyncio.gather(stepping_down, asyncio.sleep(settings.drain_seconds))


def _step_down(leader: Leader, parts: Sequence[Part]) -> None:
    try:
        if leader.resign():
            for finish in (each for part in parts for each in part.on_resigning):
                finish()
    except GpufracError as error:
        log.warning("cannot hand over to the next leader: %s", error)


@contextlib.asynccontextmanager
async def _listen(
    app: web.Application, address: str | None, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """On the way out, waits for the requests in progress."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=TIMEOUT_SECONDS, auto_decompress=False)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address, port, ssl_context=tls, backlog=1024).start()
        except OSError as error:
            raise GpufracError(
                f"cannot listen on {address or '*'}:{port} ({error.strerror}): "
                "change --bind-address, --port or --status-port"
            ) from error
        yield
    finally:
        await runner.cleanup()
