"""The cache salt that keeps one tenant's prefixes apart from another's."""

from hashlib import blake2b


def tenant_salt(secret: bytes, tenant: str, clients_salt: object) -> str:
    """No salt that a client picks can give another tenant's."""
    names = ascii((tenant, clients_salt or "")).encode()
    return blake2b(names, key=blake2b(secret).digest(), digest_size=16).hexdigest()
