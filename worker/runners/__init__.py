"""What computes a step: a model in torch, or a timing model that only waits."""
