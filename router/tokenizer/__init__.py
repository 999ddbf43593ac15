"""From a request to its tokens, and from tokens to chained block hashes."""
