"""Leases as the place where replicas agree: what the mode guard's and the budgets' ledgers have in common."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, TypeVar

from dra_driver.kube import LEASES, ApiError, Json, Kube

Question = TypeVar("Question")
Answer = TypeVar("Answer")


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

    def swap(self, name: str, lease: Json | None, ledger: str, spec: Mapping[str, str]) -> Json | None:
        """The Lease as stored, or None if `lease` was out of date."""
        metadata: Json = dict(lease["metadata"]) if lease else {"name": name}
        # Clears the record of field owners, after which the API server stops working it out at each write.
        metadata["managedFields"] = [{}]
        metadata["labels"] = metadata.get("labels", {}) | self.labels
        metadata["annotations"] = metadata.get("annotations", {}) | {self.annotation: ledger}
        body = {"metadata": metadata, "spec": spec}
        try:
            if lease:
                return self.kube.replace(LEASES.path(self.namespace, name), body)
            return self.kube.create(LEASES.path(self.namespace), body)
        except ApiError as error:
            if error.status in ((404, 409) if lease else (409,)):
                return None
            raise

    def delete(self, lease: Json) -> None:
        metadata = lease["metadata"]
        preconditions = {key: metadata[key] for key in ("uid", "resourceVersion")}
        self.kube.delete(LEASES.path(self.namespace, metadata["name"]), {"preconditions": preconditions})


class Batcher(Generic[Question, Answer]):
    """Lets the questions that arrive during one write of a ledger share the next."""

    def __init__(self) -> None:
        # Also held by whoever writes the ledger without a question.
        self.writing = threading.Lock()
        self._joining = threading.Lock()
        self._waiting: list[tuple[Question, Future[Answer]]] = []

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def ask(self, question: Question, answer_all: Callable[[Sequence[Question]], Sequence[Answer]]) -> Answer:
        outcome: Future[Answer] = Future()
        with self._joining:
            self._waiting.append((question, outcome))
        with self.writing:
            if not outcome.done():
                with self._joining:
                    batch, self._waiting = self._waiting, []
                try:
                    answers = answer_all([each for each, _ in batch])
                except Exception as error:
                    for _, waiter in batch:
                        waiter.set_exception(error)
                else:
                    for (_, waiter), answer in zip(batch, answers, strict=True):
                        waiter.set_result(answer)
        return outcome.result()
