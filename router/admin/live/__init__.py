"""The live page, and the figures that it shows."""
