"""Self-made serving certificates, and when each is renewed, trusted and served.

Each certificate has a CA of its own, whose key is thrown away. A renewal keeps the previous pair: both CAs
are trusted, and the old certificate is served until every API server has had time to learn the new CA.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

LIFETIME = timedelta(days=365)
RENEW_BEFORE = timedelta(days=120)
OVERLAP = timedelta(hours=1)
_CLOCK_SKEW = timedelta(hours=1)
_PEM = serialization.Encoding.PEM
_PREVIOUS = "previous."


@dataclass(frozen=True)
class Identity:
    """In PEM."""

    ca: bytes
    certificate: bytes
    key: bytes

    @property
    def leaf(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.certificate)

    def serves(self, host: str, now: datetime) -> bool:
        """False also if it is damaged."""
        try:
            leaf = self.leaf
            leaf.verify_directly_issued_by(x509.load_pem_x509_certificate(self.ca))
            names = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            return (
                serialization.load_pem_private_key(self.key, None).public_key() == leaf.public_key()
                and host in names.get_values_for_type(x509.DNSName)
                and leaf.not_valid_before_utc <= now < leaf.not_valid_after_utc
            )
        except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.ExtensionNotFound):
            return False


@dataclass(frozen=True)
class Keyring:
    newest: Identity
    previous: Identity | None = None

    @property
    def ca_bundle(self) -> bytes:
        return self.newest.ca + (self.previous.ca if self.previous else b"")

    def serving(self, now: datetime) -> Identity:
        issued = self.newest.leaf.not_valid_before_utc + _CLOCK_SKEW
        return self.previous if self.previous and now < issued + OVERLAP else self.newest

    def files(self) -> dict[str, bytes]:
        """The Secret's content."""
        return {
            f"{prefix}{name}": content
            for prefix, each in (("", self.newest), (_PREVIOUS, self.previous))
            if each
            for name, content in (("ca.crt", each.ca), ("tls.crt", each.certificate), ("tls.key", each.key))
        }


def renewed(files: Mapping[str, bytes], host: str, now: datetime) -> Keyring:
    """The keyring in `files`, with what is missing, damaged or near its end replaced."""
    stored = (
        Identity(*(files.get(f"{prefix}{name}", b"") for name in ("ca.crt", "tls.crt", "tls.key")))
        for prefix in ("", _PREVIOUS)
    )
    usable = [identity for identity in stored if identity.serves(host, now)]
    if not usable or usable[0].leaf.not_valid_after_utc - now < RENEW_BEFORE:
        usable.insert(0, issue(host, now))
    return Keyring(*usable[:2])


def issue(host: str, now: datetime) -> Identity:
    ca_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    ca_name = _name(f"gpufrac CA {now:%Y-%m-%d %H:%M:%S}")
    builder = x509.CertificateBuilder(
        issuer_name=ca_name, not_valid_before=now - _CLOCK_SKEW, not_valid_after=now + LIFETIME
    )
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    ca = (
        builder.subject_name(ca_name)
        .serial_number(x509.random_serial_number())
        .public_key(ca_key.public_key())
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(ca_key.public_key()), critical=False)
        .sign(ca_key, hashes.SHA256())
    )
    leaf = (
        builder.subject_name(_name("gpufrac controller"))
        .serial_number(x509.random_serial_number())
        .public_key(key.public_key())
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), critical=False
        )
        .sign(ca_key, hashes.SHA256())
    )
    key_pem = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Identity(ca.public_bytes(_PEM), leaf.public_bytes(_PEM), key_pem)


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
