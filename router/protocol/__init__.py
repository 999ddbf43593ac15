"""The wire, shared with the worker: request fields, SSE, usage, errors and cache events."""
