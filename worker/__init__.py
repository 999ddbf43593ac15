"""An inference engine with a paged prefix cache and continuous batching."""
