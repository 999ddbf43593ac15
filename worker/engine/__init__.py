"""The step loop, its scheduler, and the step that it hands to a runner."""
