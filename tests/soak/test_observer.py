from tests.soak import observer
from tests.soak.workloads import KINDS

KIND = {kind.name: kind for kind in KINDS}


def look(*names):
    """What the observer finds when well-limited containers of these kinds run on one GPU."""
    kinds = {f"{number:036}": KIND[name] for number, name in enumerate(names)}
    state = {
        "processes": [{"cgroup": f"/pod{uid}/c", "memory": {"A": 1}} for uid in kinds],
        "limits": [
            {"cgroup": f"/pod{uid}/c", "gpu": "A", "soft": kind.request << 20, "hard": kind.limit << 20}
            for uid, kind in kinds.items()
        ],
    }
    return list(observer.in_driver(state, kinds))


def allocated(mode, memory):
    devices = {
        "results": [{"pool": "A", "consumedCapacity": {"memory": memory}}],
        "config": [{"opaque": {"parameters": {"computeMode": mode}}}],
    }
    return {"status": {"allocation": {"devices": devices}}}


def test_mixed_and_overbooked_gpus_are_seen_in_the_driver():
    assert look("shared-large", "shared-large", "shared-burst") == []
    assert look("shared", "sliced") == ["in the driver, A mixed sm-sharing and time-slicing"]
    assert look(*["shared-large"] * 3) == ["in the driver, A was booked to 105000Mi"]


def test_mixed_and_overbooked_gpus_are_seen_in_the_claims():
    claims = [allocated("sm-sharing", "40Gi"), allocated("time-slicing", "40000Mi"), {"status": {}}]
    assert list(observer.in_claims(claims)) == [
        "in the API, A mixed sm-sharing and time-slicing",
        "in the API, A was booked to 80960Mi",
    ]
