"""Finds the tenant that a key belongs to."""

from collections.abc import Callable
from hashlib import sha256

from router.protocol.errors import ApiError
from router.protocol.keys import wrong_key
from router.settings.gateway import Settings, TenantSettings
from router.tenants.tenant import Spending, Tenant


class Directory:
    """The tenants and the admin, by their keys."""

    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.tenants: dict[str, Tenant] = {}
        self._by_key: dict[bytes, Tenant] = {}
        self._anyone = Tenant(TenantSettings.anonymous(), clock())
        self._heard: dict[str, dict[str, Spending]] = {}
        self._admin: bytes | None = None
        self._gateways, self._split = settings.processes, 1
        self.configure(settings)

    @property
    def isolating(self) -> bool:
        """Whether there are keys, and so tenants to keep apart."""
        return bool(self._by_key)

    def configure(self, settings: Settings) -> None:
        """Tenants that stay keep what they have spent."""
        before, self.tenants, self._by_key = self.tenants, {}, {}
        for entry in settings.all_tenants:
            tenant = self.tenants[entry.name] = before.get(entry.name) or Tenant(
                entry, self._clock()
            )
            tenant.settings, tenant.split = entry, self._split
            self._by_key |= {_digest(key.get_secret_value().encode()): tenant for key in entry.keys}
        groups = {entry.cache_group or entry.name for entry in settings.all_tenants}
        self.needs_salts = len(groups) > 1 and not settings.allow_shared_caches
        """Whether a worker that cannot keep caches apart must get no prompts."""
        key = settings.admin_key
        self._admin = _digest(key.get_secret_value().encode()) if key else None

    def authenticate(self, key: bytes) -> Tenant:
        if not self._by_key:
            return self._anyone
        if tenant := self._by_key.get(_digest(key)):
            return tenant
        raise wrong_key(key)

    def find(self, name: str) -> Tenant:
        """For work that outlasts its request, and so may outlast its tenant."""
        if tenant := self.tenants.get(name) if self.isolating or name else self._anyone:
            return tenant
        raise ApiError(403, "The batch's tenant no longer exists.", code="unknown_tenant")

    def authorize_admin(self, key: bytes, changes: bool) -> None:
        """Where there are no keys at all, anyone may look, but nobody may change anything."""
        if self._admin is None and (changes or self.isolating):
            raise ApiError(403, "This route needs an admin key, and none is set: set admin_key.")
        if self._admin is not None and _digest(key) != self._admin:
            raise wrong_key(key, "admin key")

    def spending(self) -> dict[str, Spending]:
        return {name: t.spending for name, t in self.tenants.items() if t.spending.requests}

    def hear(self, reports: dict[str, dict[str, Spending]]) -> None:
        """Take in the other gateways' totals."""
        heard, self._heard = self._heard, reports
        self._gateways = 1 + len(reports)
        self._set_split(1)
        for gateway, report in reports.items():
            # What a gateway had spent when first heard of may be long past.
            earlier = heard.get(gateway, report)
            for name in report.keys() & self.tenants.keys():
                tenant, now, then = self.tenants[name], report[name], earlier.get(name, Spending())
                if now.requests < then.requests:  # A reload there made the tenant anew.
                    then = Spending()
                tenant.open_elsewhere += now.open
                requests, tokens = now.requests - then.requests, now.tokens - then.tokens
                tenant.spent_elsewhere(requests, tokens, self._clock())

    def lose_contact(self) -> None:
        """Called while Redis is away. The other gateways are taken to go on serving."""
        self._heard = {}
        self._set_split(self._gateways)

    def _set_split(self, gateways: int) -> None:
        self._split = gateways
        for tenant in self.tenants.values():
            tenant.split, tenant.open_elsewhere = gateways, 0


def _digest(key: bytes) -> bytes:
    # Comparing digests takes no longer for a nearly right key than for any other.
    return sha256(key).digest()
