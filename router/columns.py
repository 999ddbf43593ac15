"""What usage records can be grouped by besides their labels. No label may be named like one."""

COLUMNS = ("tenant", "model", "worker", "outcome", "reason", "path", "day", "hour")
