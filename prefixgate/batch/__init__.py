"""The `batch` command's files and progress."""
