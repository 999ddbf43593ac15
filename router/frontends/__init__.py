"""The ways in which requests reach the gateway. Only these know a client."""
