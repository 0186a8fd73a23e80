"""The controller's two HTTP servers: admission, and health with metrics."""

import asyncio
import gzip
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Counter, Histogram, generate_latest

from controller.serving.review import LARGEST_REVIEW, Review, Verdict, Webhook, read_review, write_verdict
from dra_driver.errors import GpufracError
from dra_driver.kube import ApiError

log = logging.getLogger(__name__)

_WORKERS = 32
_LAG_POLLS, _POLL_SECONDS = 40, 0.05

DURATION = Histogram(
    "gpufrac_admission_duration_seconds",
    "Time taken to answer an admission request.",
    ["webhook"],
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10),
)
ERRORS = Counter("gpufrac_admission_errors", "Admission requests that could not be decided.", ["webhook"])
REFUSALS = Counter("gpufrac_admission_refusals", "Admission requests that were refused.", ["webhook"])
UNRECOGNISED = Counter("gpufrac_admission_unrecognised", "Admission requests that lacked the path's token.")


@dataclass(frozen=True)
class Callers:
    """How a request shows that it comes from the API server."""

    # Whether the webhook configuration names a path: see `path_tokens`.
    is_named: Callable[[str], bool] = lambda path: True
    # The names of which its client certificate must have one, if there are any.
    names: Collection[str] = ()

    def check_certificate(self, request: web.Request) -> None:
        if not self.names:
            return
        certificate = request.get_extra_info("peercert") or {}
        fields = (*chain(*certificate.get("subject", ())), *certificate.get("subjectAltName", ()))
        found = [value for field, value in fields if field in ("commonName", "DNS")]
        if not any(name in self.names for name in found):
            raise web.HTTPForbidden(
                text=f"the client certificate is for {found}, and --client-name lacks that\n"
            )

    async def knows_path(self, request: web.Request) -> bool:
        for _ in range(_LAG_POLLS):  # The API server may have read a new configuration before this replica.
            if self.is_named(request.path):
                return True
            await asyncio.sleep(_POLL_SECONDS)
        return False


def admission_app(
    webhooks: Iterable[Webhook],
    stopping: Callable[[], bool],
    on_review: Callable[[], None] = lambda: None,
    callers: Callers | None = None,
) -> web.Application:
    app = web.Application(client_max_size=LARGEST_REVIEW)
    for webhook in webhooks:
        route = _route(webhook, stopping, on_review, callers or Callers())
        app.router.add_post(webhook.path, route)
        app.router.add_post(f"{webhook.path}/{{token}}", route)
    return app


def status_app(
    not_ready: Callable[[], str | None], more_metrics: Iterable[Callable[[], str]] = ()
) -> web.Application:
    """`not_ready` gives the reason why this replica should get no traffic, if there is one."""

    async def readyz(request: web.Request) -> web.Response:
        reason = not_ready()
        return web.Response(status=503 if reason else 200, text=f"{reason or 'ok'}\n")

    async def healthz(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    def page(compressed: bool) -> bytes:
        text = generate_latest() + "".join(more() for more in more_metrics).encode()
        return gzip.compress(text, compresslevel=1) if compressed else text

    async def metrics(request: web.Request) -> web.Response:
        compressed = "gzip" in request.headers.get("Accept-Encoding", "")
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4} | (
            {"Content-Encoding": "gzip"} if compressed else {}
        )
        # Off the loop, which admission shares.
        return web.Response(body=await asyncio.to_thread(page, compressed), headers=headers)

    app = web.Application()
    app.router.add_get("/readyz", readyz)
    app.router.add_get("/healthz", healthz)
    app.router.add_get("/metrics", metrics)
    return app


def _route(
    webhook: Webhook, stopping: Callable[[], bool], on_review: Callable[[], None], callers: Callers
) -> Callable[[web.Request], Awaitable[web.Response]]:
    # A pool each, so that a webhook which waits for the API server holds up no other.
    workers = ThreadPoolExecutor(_WORKERS, thread_name_prefix=webhook.name)
    duration, errors = DURATION.labels(webhook.name), ERRORS.labels(webhook.name)
    REFUSALS.labels(webhook.name)

    async def handle(request: web.Request) -> web.Response:
        callers.check_certificate(request)
        if webhook.side_effects and not await callers.knows_path(request):
            UNRECOGNISED.inc()
            asked = replace(webhook, handler=_refuse_stranger)
        else:
            asked = webhook
            on_review()
        with duration.time(), errors.count_exceptions():
            body = await request.read()
            try:
                reply = await asyncio.get_running_loop().run_in_executor(workers, answer, asked, body)
            except GpufracError as error:
                log.warning("%s: %s", webhook.name, error)
                raise web.HTTPBadRequest(text=f"{error}\n") from None
        response = web.Response(body=reply, content_type="application/json")
        if stopping():
            response.force_close()  # Or the API server would keep this connection to the last moment.
        return response

    return handle


def _refuse_stranger(review: Review) -> Verdict:
    return Verdict(
        "gpufrac could not decide, so try again: its webhook configuration does not name this path"
    )


def answer(webhook: Webhook, body: bytes) -> bytes:
    """The reply to one AdmissionReview. Raises GpufracError if `body` is not one."""
    review = read_review(body)
    counter = REFUSALS
    try:
        verdict = webhook.handler(review)
    except ApiError as error:
        log.warning("%s could not decide: %s", webhook.name, error)
        counter, verdict = ERRORS, Verdict(f"gpufrac could not decide, so try again: {error}")
    except GpufracError as error:
        verdict = Verdict(str(error))
    except Exception as error:
        log.exception("%s failed", webhook.name)
        counter, verdict = (
            ERRORS,
            Verdict(f"gpufrac failed ({type(error).__name__}): see its controller's log"),
        )
    if verdict.refusal is not None:
        counter.labels(webhook.name).inc()
    return write_verdict(review, verdict)
