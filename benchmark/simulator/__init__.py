"""The gateway's own scheduling and the worker's own cache, on a virtual clock."""
