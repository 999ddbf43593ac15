"""The real worker with a timing model in place of a GPU."""
