"""Workloads by name: `NAME`, or `NAME:option=value,option=value`."""
