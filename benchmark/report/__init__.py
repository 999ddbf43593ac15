"""Runs as tables, JSON, plots and one HTML page."""
