"""Made-up text of a known length in tokens, in which shared prefixes are shared text."""

import hashlib

import numpy as np

# 256 words, so that a byte picks one. All have four letters, so that text is one table look-up.
# With a space in front, each is one token for SmolLM2 and for GPT-2.
WORDS = """
able also area army away baby back band bank base bear beat best bill blue boat body book born
both call came camp card care case cash cell club coal coat code cold come cook copy core corn
cost crew crop dark date deal deep desk diet door down drop dust duty each earn east easy else
even ever face fact fair fall fast feed feel file fill film find fire firm fish five flat flow
food form four free from fuel full fund game gate gift give glad goal good grow hair half hall
hand hard head hear heat help here high hill hole home hope host hour huge idea into iron item
join jump just keep king know lack lake land last late leaf left less life lift like line list
live load loan lock long look love main make many mark meal mean mile milk mind moon more most
move must name near neck need news next nine note once only open over pack pair park part pass
past path plan play plot pool port post pull race rain rank rare rate read real rice rich ride
ring rise risk road role roof room root rule safe salt sand save seat seed sell send ship show
side sign site size skin slow soft soil some song soon sort star step stop such sure take talk
tall team tell term test text time tool tree trip true turn type unit view wait walk wall warm
wave week west wild wind wood word work yard
"""
_TABLE = np.array([f" {word}" for word in WORDS.split()], dtype="S5")


def made_up(seed: bytes, tokens: int) -> str:
    """The same seed gives the same text, and a shorter text is a prefix of a longer one."""
    return _spell(_picks(seed, tokens))


def made_up_blocks(salt: bytes, hashes: bytes, block_size: int) -> str:
    """`block_size` tokens for each packed hash, which with the salt alone decides them."""
    # SplitMix64's mixing step, for all blocks at once. Each output picks eight words.
    offsets = np.frombuffer(_picks(salt, 8 * -(-block_size // 8)), np.uint64)
    state = np.frombuffer(hashes, np.uint64)[:, None] + offsets
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    return _spell(state.view(np.uint8)[:, :block_size].tobytes())


def _picks(seed: bytes, count: int) -> bytes:
    return hashlib.shake_128(seed).digest(count)


def _spell(picks: bytes) -> str:
    return _TABLE.take(np.frombuffer(picks, np.uint8)).tobytes().decode()
