"""Setting a budget or a guarantee, and what `status` and `explain` then say of it."""

from types import SimpleNamespace

import pytest

from controller.budget.amounts import check_amounts
from dra_driver.charges import BUDGET_ANNOTATION, GUARANTEE_ANNOTATION, Budget
from dra_driver.cluster.teams import Demands, assemble_teams
from dra_driver.sizes import GIB
from gpufrac.explain.team_limits import over_budget
from gpufrac.output.teams import describe_teams, teams_json
from tests.controller.fake_api import allocation
from tests.controller.test_budgets import H100, ask, spec


def namespace(budget=None, guarantee=None, name="team"):
    given = {BUDGET_ANNOTATION: budget, GUARANTEE_ANNOTATION: guarantee}
    return {"metadata": {"name": name, "annotations": {k: v for k, v in given.items() if v is not None}}}


def check(new, old=None):
    return check_amounts(new, old, {"team": Budget(50 * GIB), "other": Budget(60 * GIB)}, 100 * GIB)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("80GB", "80Gi"),
        (" 80 gb", "80Gi"),
        ("80g", "80Gi"),
        ("80 gigs", "80Gi"),
        ("80", "80Gi"),
        ("81920", "81920Mi"),
        ("500MB", "500Mi"),
        ("1.5TB", "1.5Ti"),
        ("80Gi; rm -rf", "320Gi"),
        ("", "320Gi"),
    ],
)
def test_a_guarantee_that_cannot_be_read_is_refused_and_such_a_budget_warned_of(text, meant):
    assert check(namespace(guarantee=text)).refusal.endswith(f"team {GUARANTEE_ANNOTATION}={meant}`")
    verdict = check(namespace(budget=text))
    assert verdict.refusal is None
    assert [each.endswith(f"team {BUDGET_ANNOTATION}={meant}`") for each in verdict.warnings] == [True]


@pytest.mark.parametrize(
    ("new", "old", "warned"),
    [
        (namespace("40Gi", "40Gi"), None, []),
        (namespace("0", "0"), None, []),
        (namespace(guarantee="41Gi"), None, ["add up to 101Gi, but the cluster's GPUs have 100Gi"]),
        (namespace("30Gi", "40Gi"), namespace("40Gi", "40Gi"), ["40Gi, is above its budget of 30Gi"]),
        (namespace(guarantee="8000000"), None, ["write 8000000Mi"]),
        (namespace("40Gi", "lots"), namespace("30Gi", "lots"), []),
        (namespace("lots", "40Gi"), namespace("lots"), []),
    ],
)
def test_only_what_is_being_set_is_checked(new, old, warned):
    verdict = check(new, old)
    assert verdict.refusal is None
    assert all(words in warning for words, warning in zip(warned, verdict.warnings, strict=True))


def teams_with(namespaces, held, *waiting):
    """`held` is allocated to the namespace `team`, in which pods p0, p1, ... wait. There is one 80Gi GPU."""
    demands, inside = Demands(), {"namespace": "team", "name": "claim"}
    status = allocation(("gpu-0", "time-slicing"), consumedCapacity={"memory": held})
    demands.note({"metadata": inside, "status": status})
    for number, size in enumerate(waiting):
        owners = [{"kind": "Pod", "name": f"p{number}"}]
        demands.note({"metadata": inside | {"ownerReferences": owners}, "spec": spec(ask(size))})
    return assemble_teams(namespaces, [], [H100], demands)


@pytest.mark.parametrize(
    ("held", "waiting", "said"),
    [
        (
            "20Gi",
            ["4Gi", "8Gi"],
            "20Gi of 60Gi in use. Another 12Gi is kept for pending claims: pod p1 and pod p0.",
        ),
        ("20Gi", ["30Gi"] * 2, "20Gi of 60Gi in use. Waiting for more than it has left: pod p0 and pod p1."),
        ("70Gi", [], "60Gi. It holds 70Gi, which is 10Gi more."),
        (
            "20Gi",
            ["120Gi"] * 1000,
            "20Gi of 60Gi in use. Waiting, but set aside and not counted: "
            "pod p0, pod p1, pod p2 and 997 more.",
        ),
    ],
)
def test_status_tells_allocated_from_waiting_memory_and_names_what_waits(held, waiting, said):
    assert list(describe_teams(teams_with([namespace("60Gi")], held, *waiting), None)) == [
        f"Budget of team: {said}"
    ]


def test_json_and_explain_name_the_pods_that_hold_a_budget():
    teams = teams_with([namespace("60Gi")], "20Gi", "30Gi", "120Gi")
    [budget] = teams_json(teams, None)["budgets"]
    amounts = [budget[f"{each}Bytes"] // GIB for each in ("used", "allocated", "waiting", "setAside")]
    assert amounts == [50, 20, 30, 120]
    assert [(each["pod"], each["counted"]) for each in budget["waiting"]] == [("p0", True), ("p1", False)]
    finding = over_budget(
        {"metadata": {"namespace": "team"}}, [SimpleNamespace(claim=None, **spec(ask("11Gi")))], teams
    )
    assert finding.message.endswith(
        "50Gi of 60Gi is in use. Of that, 30Gi is kept for pending claims: pod p0."
    )


def test_status_shows_what_is_borrowed_and_what_cannot_be_kept():
    everyone = [namespace(None, "30Gi"), namespace("50Gi", "60Gi", "other"), namespace(None, "8GB", "typo")]
    teams = teams_with(everyone, "40Gi", "5Gi")
    _, other, team, typo, above, total = describe_teams(teams, None)
    assert other == "Guarantee of other: 60Gi. It holds 0, of which none is borrowed."
    assert team == "Guarantee of team: 30Gi. It holds 40Gi, of which 10Gi is borrowed."
    assert f"{GUARANTEE_ANNOTATION}=8Gi" in typo
    assert "is above its budget of 50Gi" in above
    assert "add up to 90Gi, but the cluster's GPUs have 80Gi" in total
    shown = [
        (each["guaranteeBytes"], each["borrowedBytes"]) for each in teams_json(teams, None)["guarantees"]
    ]
    assert shown == [(60 * GIB, 0), (30 * GIB, 10 * GIB), (None, None)]
    assert teams_json(teams, "team")["guaranteeWarnings"] == [total]
