"""The command line: reads settings, builds the objects and starts the processes."""

__version__ = "0.1.0"
