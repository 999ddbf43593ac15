"""Batch files for tests."""

import json
from random import Random

from tests.mocks import chat


def request(custom_id, text="hello", **fields):
    body = chat(text, **{"max_tokens": 4, "user": custom_id} | fields)
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def grouped(groups, size):
    """Shuffled requests named GROUP-MEMBER, where each group shares a long context."""
    requests = [
        request(f"{group}-{member}", f"context {group} " * 400 + f"question {member} " * 20)
        for group in range(groups)
        for member in range(size)
    ]
    Random(0).shuffle(requests)
    return requests


def write(path, requests):
    path.write_text("".join(json.dumps(request) + "\n" for request in requests))
    return path
