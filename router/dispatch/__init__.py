"""The one request path, from a request to its outcome. It knows no client's socket."""
