"""What `check-gpu` runs: the GPU path against the plain one, and its speed."""
