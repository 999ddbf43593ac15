"""The picker's certificate: the operator's, read anew for each connection, or a self-signed one."""

from datetime import UTC, datetime, timedelta

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from router.settings.picker import PickerSettings


def credentials(settings: PickerSettings) -> grpc.ServerCredentials:
    if not (folder := settings.certificate_folder):
        return grpc.ssl_server_credentials([self_signed()])

    def current() -> grpc.ServerCertificateConfiguration:
        pair = (folder / "tls.key").read_bytes(), (folder / "tls.crt").read_bytes()
        return grpc.ssl_server_certificate_configuration([pair])

    return grpc.dynamic_ssl_server_credentials(current(), current)


def self_signed() -> tuple[bytes, bytes]:
    """A key and its certificate, as gateways expect of a picker by default."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "prefixgate")])
    serial, lifetime = x509.random_serial_number(), (now - timedelta(1), now + timedelta(3650))
    builder = x509.CertificateBuilder(name, name, key.public_key(), serial, *lifetime)
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private = key.private_bytes(pem, form, serialization.NoEncryption())
    return private, builder.sign(key, hashes.SHA256()).public_bytes(pem)
