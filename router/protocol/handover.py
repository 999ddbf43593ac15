"""A prompt's token ids, on their way from a gateway to a worker that would have to compute them."""

import msgspec

HANDOVER_FIELD = "prefixgate_tokens"


class TokenHandover(msgspec.Struct):
    """The worker still renders the prompt, and takes the ids only if it gets the same `proof`."""

    proof: bytes
    """A digest of the tokenizer and of the text that it was given."""
    tokens: bytes
    """Packed, as a JSON list of them would cost several times as much to write and read."""
