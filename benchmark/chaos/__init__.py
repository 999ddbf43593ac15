"""Breaks workers under load, one at a time, and counts the requests that a router loses."""
