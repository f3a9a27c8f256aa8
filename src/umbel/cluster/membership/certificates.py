"""A private certificate authority."""

import datetime
import ipaddress
from collections.abc import Iterable
from typing import NamedTuple, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

# Certificates never expire: a board without a battery wakes up in 1970, and nobody is there to
# renew a sensor's. A node is shut out by revoking it. The last date is RFC 5280's "never".
_FROM = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_UNTIL = datetime.datetime(9999, 12, 31, 23, 59, 59, tzinfo=datetime.UTC)
_SIGNATURE = ec.ECDSA(hashes.SHA256())
_PEM = serialization.Encoding.PEM


class Credentials(NamedTuple):
    """What one end of a mutual TLS connection needs, each part in PEM."""

    authority: bytes
    certificate: bytes
    key: bytes


class Authority:
    """Signs certificates and documents."""

    def __init__(self, certificate: bytes, key: bytes) -> None:
        self.certificate = certificate
        self.key = key
        self._subject = x509.load_pem_x509_certificate(certificate).subject
        loaded = serialization.load_pem_private_key(key, None)
        if not isinstance(loaded, ec.EllipticCurvePrivateKey):
            raise ValueError("this is not a key that Umbel made")
        self._key = loaded

    @classmethod
    def new(cls, title: str) -> Self:
        """Create an authority with a new key."""
        key, subject = _new_key(), _subject(title)
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        certificate = (
            _builder(subject, subject, key, key, x509.random_serial_number())
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
            .sign(key, hashes.SHA256())
        )
        return cls(certificate.public_bytes(_PEM), _in_pem(key))

    def issue(self, title: str, serial: int, hosts: Iterable[str]) -> Credentials:
        """Create a key, and a certificate with which its holder can both listen and dial."""
        key = _new_key()
        purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        certificate = (
            _builder(_subject(title), self._subject, key, self._key, serial)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
            .add_extension(x509.SubjectAlternativeName(map(_host, hosts)), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return Credentials(self.certificate, certificate.public_bytes(_PEM), _in_pem(key))

    def revocation_list(self, serials: Iterable[int]) -> bytes:
        """A CRL in DER, which every version of etcd reads."""
        builder = x509.CertificateRevocationListBuilder(self._subject, _FROM, _UNTIL)
        for serial in serials:
            entry = x509.RevokedCertificateBuilder(serial, _FROM).build()
            builder = builder.add_revoked_certificate(entry)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.DER)

    def sign(self, document: bytes) -> bytes:
        """Sign a document. `is_signed` checks the signature."""
        return self._key.sign(document, _SIGNATURE)


def is_signed(document: bytes, signature: bytes, authority: bytes) -> bool:
    """Whether the authority with this certificate has signed a document."""
    key = x509.load_pem_x509_certificate(authority).public_key()
    if not isinstance(key, ec.EllipticCurvePublicKey):
        return False
    try:
        key.verify(signature, document, _SIGNATURE)
    except InvalidSignature:
        return False
    return True


def serial_of(credentials: Credentials) -> int:
    """The certificate's serial number. Raises `ValueError` unless the parts belong together."""
    certificate = x509.load_pem_x509_certificate(credentials.certificate)
    key = serialization.load_pem_private_key(credentials.key, None)
    if key.public_key() != certificate.public_key():
        raise ValueError("the key is not the certificate's")
    try:
        certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(credentials.authority))
    except InvalidSignature:
        raise ValueError("the certificate is from another authority") from None
    return certificate.serial_number


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _in_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _subject(title: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, title)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _builder(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    issuers_key: ec.EllipticCurvePrivateKey,
    serial: int,
) -> x509.CertificateBuilder:
    own_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    issuers_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuers_key.public_key())
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), serial, _FROM, _UNTIL)
    return builder.add_extension(own_id, critical=False).add_extension(issuers_id, critical=False)
