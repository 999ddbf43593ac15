"""Offline batches: requests that are all known in advance."""
