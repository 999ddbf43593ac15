"""The one request path: tokenize, match, schedule, relay, account."""
