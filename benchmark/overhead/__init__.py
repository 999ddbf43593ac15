"""CPU time a request of the gateway and of peer routers, in one run."""
