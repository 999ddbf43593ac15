"""Finds workers that the settings do not name one by one."""
