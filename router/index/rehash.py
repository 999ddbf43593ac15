"""From the tokens in a cache event to the gateway's own block hashes."""

from dataclasses import dataclass

from router.protocol.events import BlockStored
from router.tokenizer.blocks import BlockHasher, pack_tokens


@dataclass(frozen=True)
class TokenRehasher:
    """Hashes an engine's blocks as the gateway hashes a prompt for `model`."""

    hasher: BlockHasher
    model: str

    def __call__(self, event: BlockStored, parent: bytes) -> bytes:
        """The hashes that follow `parent`, for as many of the event's blocks as can be named."""
        tokens, size, adapter = event.token_ids, event.block_size, event.lora_name
        # Sliding windows skip blocks.
        if len(tokens) != len(event.block_hashes) * size or (event.lora_id and not adapter):
            return b""
        if tokens and isinstance(tokens[0], list):
            tokens = [pair[0] for pair in tokens]
        salt = event.cache_salt
        for index, extras in enumerate(event.extra_keys or ()):
            keys = list(extras or ())
            if adapter in keys:
                keys.remove(adapter)
            if index == 0 and not parent and keys and isinstance(keys[-1], str):
                salt = keys.pop()
            if keys:  # An image, say, which the gateway names in its own way.
                tokens = tokens[: index * size]
                break
        start = parent or self.hasher.root(adapter or self.model, salt or "")
        return self.hasher.chain(start, pack_tokens(tokens))
