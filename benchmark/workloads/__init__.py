"""Workloads: one description of traffic, for the load client and the simulator alike."""
