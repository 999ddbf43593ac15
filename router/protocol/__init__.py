"""The wire: request fields, SSE framing, usage and errors."""
