"""Leases as the place where replicas agree: what the mode guard's and the budgets' ledgers have in common."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from dra_driver.claims import ApiModel
from dra_driver.errors import GpufracError
from dra_driver.kube import LEASES, ApiError, Json, Kube, tolerating

log = logging.getLogger(__name__)

# The API server's default request timeout. An approval that has not committed by then never will.
COMMIT_SECONDS = 60.0
# A webhook's timeout, after which nobody waits for the answer.
_PATIENCE_SECONDS = 10.0

Question = TypeVar("Question")
Answer = TypeVar("Answer")
Stored = TypeVar("Stored", bound=ApiModel)


class NewerLedgerError(GpufracError):
    """The ledger is not damaged, so it must not be overwritten."""


class _Versioned(ApiModel):
    format: int = 1


def parse_ledger(lease: Mapping[str, Any], annotation: str, model: type[Stored]) -> Stored:
    """Raises GpufracError. The default of the model's `format` is the newest that can be read."""
    name, text = lease["metadata"]["name"], (lease["metadata"].get("annotations") or {}).get(annotation, "")
    try:
        if (found := _Versioned.model_validate_json(text).format) <= model.model_fields["format"].default:
            return model.model_validate_json(text)
    except ValidationError as error:
        raise GpufracError(f"Lease {name} is damaged: the controller rebuilds it") from error
    raise NewerLedgerError(
        f"Lease {name} has format {found}, from a newer gpufrac: upgrade this one or, after a rollback, "
        "delete the Lease"
    )


def trimmed(lease: Json) -> Json:
    """Without the record of field owners, which is as large as the rest."""
    return lease | {"metadata": {k: v for k, v in lease["metadata"].items() if k != "managedFields"}}


@dataclass(frozen=True)
class LedgerLeases:
    """Those of one component. Each change succeeds only on top of the version that the caller holds."""

    kube: Kube
    namespace: str
    component: str
    annotation: str

    @property
    def labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/name": "gpufrac", "app.kubernetes.io/component": self.component}

    def find(self, name: str) -> Json | None:
        return self.kube.find(LEASES.path(self.namespace, name))

    def read(self, lease: Json | None, model: type[Stored]) -> Stored | None:
        """None if it is missing or damaged, and has to be built again. Raises NewerLedgerError."""
        try:
            return parse_ledger(lease, self.annotation, model) if lease else None
        except NewerLedgerError:
            raise
        except GpufracError as error:
            log.warning("%s", error)
            return None

    def update(
        self,
        name: str,
        lease: Json | None,
        revise: Callable[[Json | None], tuple[ApiModel | None, Answer]],
        spec: Mapping[str, str],
    ) -> tuple[Json | None, Answer]:
        """Revises `lease`, or a fresh copy if someone else wrote first. Gives the last, and its answer.

        `revise` gives the ledger to store, or None to store nothing. It must store one whenever it approves
        something: only the write shows that the Lease which it saw was current.
        """
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            ledger, answer = revise(lease)
            if ledger is None:
                return lease, answer
            if stored := self.swap(name, lease, ledger.model_dump_json(), spec):
                return stored, answer
            if time.monotonic() > deadline:
                raise ApiError(409, f"Lease {name} keeps changing")
            lease = self.find(name)

    def swap(self, name: str, lease: Json | None, ledger: str, spec: Mapping[str, str]) -> Json | None:
        """The Lease as stored, or None if `lease` was out of date."""
        metadata: Json = dict(lease["metadata"]) if lease else {"name": name}
        # Clears the record of field owners, after which the API server stops working it out at each write.
        metadata["managedFields"] = [{}]
        metadata["labels"] = metadata.get("labels", {}) | self.labels
        metadata["annotations"] = metadata.get("annotations", {}) | {self.annotation: ledger}
        body = {"metadata": metadata, "spec": spec}
        with tolerating(404, 409) if lease else tolerating(409):
            if lease:
                return self.kube.replace(LEASES.path(self.namespace, name), body)
            return self.kube.create(LEASES.path(self.namespace), body)
        return None

    def delete(self, lease: Json) -> None:
        metadata = lease["metadata"]
        preconditions = {key: metadata[key] for key in ("uid", "resourceVersion")}
        self.kube.delete(LEASES.path(self.namespace, metadata["name"]), {"preconditions": preconditions})


class Batcher(Generic[Question, Answer]):
    """Lets the questions that arrive during one write of a ledger share the next."""

    def __init__(self) -> None:
        self.writing = threading.Lock()
        self._joining = threading.Lock()
        self._waiting: dict[Future[Answer], Question] = {}

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Also for whoever writes the ledger without a question. Raises ApiError if it does not come soon."""
        if not self.writing.acquire(timeout=_PATIENCE_SECONDS):
            raise ApiError(0, "an earlier write of the ledger is still waiting for the API server")
        try:
            yield
        finally:
            self.writing.release()

    def ask(self, question: Question, answer_all: Callable[[Sequence[Question]], Sequence[Answer]]) -> Answer:
        outcome: Future[Answer] = Future()
        with self._joining:
            self._waiting[outcome] = question
        try:
            with self.turn():
                if not outcome.done():
                    self._answer_waiting(answer_all)
        finally:
            with self._joining:  # Or a later batch would hold room for a request that has failed.
                self._waiting.pop(outcome, None)
        return outcome.result(timeout=0)

    def _answer_waiting(self, answer_all: Callable[[Sequence[Question]], Sequence[Answer]]) -> None:
        with self._joining:
            batch, self._waiting = self._waiting, {}
        try:
            answers = answer_all(list(batch.values()))
        except Exception as error:
            for outcome in batch:
                outcome.set_exception(error)
        else:
            for outcome, answer in zip(batch, answers, strict=True):
                outcome.set_result(answer)
