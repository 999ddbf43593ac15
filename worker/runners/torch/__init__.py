"""The runner that computes steps with a Hugging Face model. Only this package imports torch."""
