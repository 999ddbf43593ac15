"""A forward pass for CPUs, on which every small operation and every copy shows."""
