"""What the tests of budgets and reserved tiers share."""

import json

from sandbox.api import ApiError
from tests.cluster.harness import claim_template


def claim(name, *memory, **options):
    """A ResourceClaim, from the arguments of `claim_template`."""
    template = claim_template(name, *memory, **options)
    return template | {"kind": "ResourceClaim", "spec": template["spec"]["spec"]}


def rehearse(cluster, manifest):
    """What would be stored for a claim or a template. A refusal is an ApiError."""
    path = f"/apis/resource.k8s.io/v1/namespaces/{cluster.namespace}/{manifest['kind'].lower()}s?dryRun=All"
    return json.loads(cluster.api.request("POST", path, manifest))


def refusal_of(cluster, manifest):
    try:
        rehearse(cluster, manifest)
    except ApiError as error:
        return str(error)
    return None


def wait_for_webhook(cluster, manifest, text):
    """Returns the refusal, once the webhooks' conditions have caught up and it holds `text`."""
    return cluster.wait_for(
        lambda: text in (refusal := refusal_of(cluster, manifest) or "") and refusal,
        f"a refusal with {text!r}",
    )


def explained(cluster, pod):
    """The findings of `gpufrac explain`."""
    done = cluster.run("gpufrac", "explain", pod, "-n", cluster.namespace, "-o", "json", check=False)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)["findings"]


def replica_metrics(cluster, series):
    """Its value at each controller replica."""
    pages = [
        cluster.http_get(f"http://{at}:9411/metrics").text
        for at in cluster.sandbox.settings.controllers.values()
    ]
    return [
        sum(float(line.split()[-1]) for line in page.splitlines() if line.startswith(series))
        for page in pages
    ]
