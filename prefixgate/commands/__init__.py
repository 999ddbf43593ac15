"""One module a command, listed in `prefixgate.cli.COMMANDS`.

A module's docstring is its help, `add_arguments(parser)` declares its flags and `run(args)` does
the work. Import anything heavy inside `run`, so that `--help` answers at once.
"""
