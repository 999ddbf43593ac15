"""Response ids that lead back to their worker, for their own tenant only."""

import hmac
from collections.abc import Iterable
from dataclasses import dataclass

from router.protocol.errors import ApiError


@dataclass(frozen=True, slots=True)
class ResponseIds:
    """Signs and traces one tenant's ids. Replicas need share nothing but the secret."""

    secret: bytes
    tenant: str

    def sign(self, workers_id: str, worker: str) -> str:
        signed = ascii((self.tenant, worker, workers_id)).encode()
        return f"{workers_id}_{hmac.digest(self.secret, signed, 'sha256')[:12].hex()}"

    def trace(self, signed_id: object, workers: Iterable[str]) -> tuple[str, str]:
        """The worker's own id, and the worker."""
        if isinstance(signed_id, str) and signed_id.isascii() and len(signed_id) <= 256:
            workers_id = signed_id.rpartition("_")[0]
            for worker in workers:
                if hmac.compare_digest(self.sign(workers_id, worker), signed_id):
                    return workers_id, worker
        message = "The previous response is unknown, or its worker has left. Send the whole input."
        raise ApiError(
            404, message, code="previous_response_not_found", param="previous_response_id"
        )
