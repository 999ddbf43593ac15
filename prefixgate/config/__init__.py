"""Settings from a YAML file, the environment and flags, with errors that name their source."""
