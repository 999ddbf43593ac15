"""Least load over a shared cache: any worker will do, as it pulls the prefix from its holder."""

from router.policies.least_load import LeastLoad


class SharedCache(LeastLoad):
    pulls_from = 1
