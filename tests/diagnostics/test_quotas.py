"""What `doctor` says of GPU quotas that no longer bind."""

from types import SimpleNamespace

from dra_driver.charges import BUDGET_ANNOTATION
from gpufrac.doctor.quotas import QUEUE_LABEL, check_quotas, read_quotas


def queue(name, parent=None, **gpu):
    return {
        "metadata": {"name": name},
        "spec": {"resources": {"gpu": gpu}} | ({"parentQueue": parent} if parent else {}),
    }


def report(budgets, **objects):
    objects["namespaces"] = [
        {"metadata": {"name": name, "annotations": {BUDGET_ANNOTATION: text}}}
        for name, text in budgets.items()
    ]
    kube = SimpleNamespace(items=lambda path, **query: objects.get(path.rpartition("/")[2], []))
    return [f"{each.status}: {each.message}" for each in check_quotas(read_quotas(kube))]


def test_a_kai_queue_is_warned_of_until_its_namespaces_have_budgets():
    queues = [
        queue("lab", quota=8),
        queue("vision", "lab", quota=-1, limit=-1),
        queue("free", quota=-1, limit=-1),
    ]
    pods = [{"metadata": {"namespace": name, "labels": {QUEUE_LABEL: name}}} for name in ("vision", "free")]

    assert report({"other": "1Gi"}, queues=queues, pods=pods) == [
        "warn: The GPU quota of KAI's queue vision does not count gpufrac's claims, in vision."
    ]
    assert "queue vision" in report({}, queues=queues)[0]
    assert report({"vision": "1Gi"}, queues=queues, pods=pods) == [
        "pass: GPU memory is budgeted in 1 namespace."
    ]
    assert report({}, queues=[queue("a", "b"), queue("b", "a"), queue("c", "a")]) == []


def test_a_resource_quota_on_gpus_is_warned_of_and_a_bad_budget_fails():
    quotas = [
        {"metadata": {"namespace": namespace}, "spec": {"hard": {name: "4"}}}
        for namespace, name in (
            ("a", "requests.nvidia.com/gpu"),
            ("b", "requests.cpu"),
            ("c", "nvidia.com/gpu"),
        )
    ]
    assert report({"c": "lots"}, resourcequotas=quotas) == [
        "fail: The budget of c is not a size, so every new claim there is refused.",
        "warn: A ResourceQuota on nvidia.com/gpu does not count gpufrac's claims, in a.",
    ]
