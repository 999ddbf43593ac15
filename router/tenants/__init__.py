"""Who is calling, what they may spend, and what they may learn of the cache."""
