"""Which worker holds which prefix, and in which tier. No I/O."""
