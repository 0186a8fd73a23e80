"""What a client other than the API server gets from the controller's admission port."""

import http.client
import json
import ssl

import pytest

from sandbox.configuration import CONFIG
from sandbox.settings import WEBHOOK_PORT
from tests.cluster.harness import pod
from tests.cluster.node import seen_by

FRACTION = {"gpu-memory": "4096"}


def forge(cluster, certificate=None):
    """Sends the review that the API server would for an annotated pod. Returns the status and body."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate:
        context.load_cert_chain(*map(cluster.path, certificate))
    address = cluster.sandbox.settings.controllers["controller-0"]
    connection = http.client.HTTPConnection(address, WEBHOOK_PORT)
    with context.wrap_socket(cluster.sandbox.new_socket(), server_hostname="controller") as connection.sock:
        connection.sock.connect((address, WEBHOOK_PORT))
        request = {"uid": "1", "namespace": cluster.namespace, "object": pod("forged", annotations=FRACTION)}
        connection.request("POST", "/translate-pods", json.dumps({"request": request}))
        with connection.getresponse() as response:
            return response.status, response.read().decode()


def test_a_review_without_the_paths_token_changes_nothing(cluster):
    status, body = forge(cluster)
    assert (status, json.loads(body)["response"]["allowed"]) == (200, False)
    assert cluster.items("ResourceClaimTemplate") == []


def test_with_a_client_ca_only_the_api_server_is_answered(cluster):
    certificate = (f"{CONFIG}/tls.crt", f"{CONFIG}/tls.key")
    trusting = f"--client-ca-file={certificate[0]}"
    cluster.configure("controller", args=[trusting, "--client-name=gpufrac sandbox"])
    cluster.wait_for(
        lambda: cluster.apply(pod("real", ["gpu-alloc", "--hold"], annotations=FRACTION)), "admission"
    )
    assert list(seen_by(cluster, "real").values()) == [4096]
    with pytest.raises(OSError, match=r"certificate required|EOF|reset|closed|pipe"):
        forge(cluster)

    cluster.configure("controller", args=[trusting, "--client-name=somebody else"])
    assert forge(cluster, certificate)[0] == 403
