"""The gateway: everything between a client's request and a worker's answer."""
