"""Benchmarks of the worker alone: beside another engine, beside its machine, and its host."""
