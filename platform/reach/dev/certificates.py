"""The stack's certificate authority, and the one server certificate that it issues."""

from dataclasses import dataclass
from pathlib import Path

import trustme
from cryptography.hazmat.primitives import serialization

from reach.dev.files import write_private_file
from reach.dev.ports import LOOPBACK


@dataclass(frozen=True)
class Certificates:
    AUTHORITY = "tls/ca.pem"
    SERVER = "tls/server.pem"

    authority: Path
    server: Path  # The private key, followed by the certificate.

    @classmethod
    def load_or_create(cls, directory: Path) -> Certificates:
        """Return the certificates in `directory`, generating them if they are missing.

        The authority's private key is discarded, so trusting the authority trusts only this server certificate.
        """
        certificates = cls(directory / cls.AUTHORITY, directory / cls.SERVER)
        if not (certificates.authority.exists() and certificates.server.exists()):
            certificates.server.parent.mkdir(mode=0o700, exist_ok=True)
            certificates.authority.unlink(missing_ok=True)
            authority = trustme.CA(organization_name="reach dev")
            issued = authority.issue_cert(LOOPBACK)
            # Kafka reads a key only as PKCS #8.
            key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None).private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
            write_private_file(certificates.server, key + issued.cert_chain_pems[0].bytes())
            write_private_file(certificates.authority, authority.cert_pem.bytes(), mode=0o644)
        return certificates
