"""The default policy. docs/routing.md explains it."""

from router.policies.prefix.policy import PrefixPolicy

__all__ = ["PrefixPolicy"]
