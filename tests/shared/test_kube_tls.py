"""The client trusts the cluster CAs that kubectl trusts, and no others."""

import contextlib
import ssl
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import urllib3
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from kubernetes.client.configuration import Configuration

from dra_driver.kube import ApiError, Kube
from tests.shared.api_server import ApiServer

HOST = "kubernetes.default.svc"
PEM = serialization.Encoding.PEM
# What each kind of cluster's certificates lack, in OpenSSL's words.
LACKS = {"microk8s": "key usage extension", "eks": "Authority Key Identifier"}


@pytest.fixture(autouse=True)
def strict_by_default(monkeypatch):
    """urllib3 is strict on the image's Python, so have it be that on any."""
    monkeypatch.setattr(urllib3.util.ssl_, "sys", SimpleNamespace(version_info=(3, 13)))


def write_certificates(folder, kind):
    ca_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    of_ca, of_leaf = [x509.BasicConstraints(True, None)], [x509.SubjectAlternativeName([x509.DNSName(HOST)])]
    if kind == "microk8s":
        of_ca.append(x509.SubjectKeyIdentifier.from_public_key(ca_key.public_key()))
        of_leaf.append(x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()))
    else:
        of_ca.append(x509.KeyUsage(True, False, True, False, False, True, False, False, False))

    def certificate(name, own_key, extensions):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("ca", name))
        now, day = datetime.now(UTC), timedelta(days=1)
        builder = x509.CertificateBuilder(
            issuer, subject, own_key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        for each in extensions:
            builder = builder.add_extension(each, critical=isinstance(each, x509.BasicConstraints))
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(PEM)

    private = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    folder.mkdir(exist_ok=True)
    (folder / "ca.crt").write_bytes(certificate("ca", ca_key, of_ca))
    (folder / "leaf.pem").write_bytes(certificate("leaf", key, of_leaf) + private)
    return str(folder / "ca.crt")


@contextlib.contextmanager
def serving(folder, clients=ssl.CERT_NONE):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "leaf.pem")
    context.load_verify_locations(folder / "ca.crt")
    context.verify_mode = clients
    server = ApiServer(lambda request: (200, {"kind": "APIVersions"}))
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server:
        yield server.url.replace("http:", "https:")


def connects(url, **fields):
    configuration = Configuration(host=url)
    for name, value in ({"tls_server_name": HOST} | fields).items():
        setattr(configuration, name, value)
    return Kube(configuration).get("/api") == {"kind": "APIVersions"}


@pytest.mark.parametrize("kind", LACKS)
def test_a_ca_that_lacks_an_extension_is_trusted(tmp_path, kind):
    ca = write_certificates(tmp_path, kind)
    with serving(tmp_path) as url:
        with pytest.raises(urllib3.exceptions.SSLError, match=LACKS[kind]):
            urllib3.PoolManager(ca_certs=ca, server_hostname=HOST).request("GET", url, retries=False)
        assert connects(url, ssl_ca_cert=ca)


def test_the_chain_and_the_host_name_are_still_checked(tmp_path, monkeypatch):
    ca, another = write_certificates(tmp_path, "eks"), write_certificates(tmp_path / "another", "eks")
    monkeypatch.setenv("SSL_CERT_FILE", ca)
    with serving(tmp_path) as url:
        with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
            connects(url, ssl_ca_cert=another)
        with pytest.raises(ApiError, match="Hostname mismatch"):
            connects(url, ssl_ca_cert=ca, tls_server_name="another.example")
        # The machine's own CAs count only where the kubeconfig names none.
        assert connects(url)


@pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")
def test_a_client_certificate_and_insecure_skip_tls_verify_are_honoured(tmp_path):
    write_certificates(tmp_path, "microk8s")
    with serving(tmp_path, clients=ssl.CERT_REQUIRED) as url:
        assert connects(url, verify_ssl=False, cert_file=str(tmp_path / "leaf.pem"))
