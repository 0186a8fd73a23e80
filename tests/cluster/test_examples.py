"""The examples that the demo does not run."""

from dra_driver import assets
from tests.cluster.node import published, seen_by, totals

EXAMPLES = assets.folder("examples")


def test_the_examples_get_what_their_comments_say(cluster):
    cluster.apply(
        EXAMPLES / "several-containers.yaml", EXAMPLES / "several-gpus.yaml", EXAMPLES / "whole-device.yaml"
    )

    model = seen_by(cluster, "pipeline", "model")
    assert list(model.values()) == [12 * 1024]
    assert totals(cluster.logs("pipeline", "warm-up")) == model
    assert list(seen_by(cluster, "pipeline", "reranker").values()) == [2 * 1024]

    assert sorted(seen_by(cluster, "two-gpus").values()) == [10 * 1024, 20 * 1024]

    [(uuid, total)] = seen_by(cluster, "exclusive").items()
    [gpu] = [gpu for gpu in published(cluster).values() if gpu.uuid == uuid]
    assert total << 20 >= gpu.memory
    assert uuid not in {*model, *seen_by(cluster, "two-gpus")}
