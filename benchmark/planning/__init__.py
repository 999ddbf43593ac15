"""Finds how many workers a load needs, in the simulator."""
