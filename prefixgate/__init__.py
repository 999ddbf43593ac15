"""The command line: reads settings, builds the objects and starts the processes."""
