"""The text that an emulated worker writes."""

from typing import Any

COMMON = """
the of and to in is that it for on with as at by from this be or have not are but they you we one
all can there what so if will about up out them then some would make like time just know take
people into year good could see other than now look only come over think also back after use two
how our work first well way even new want because any these give day most water long find place
"""


def single_token_words(hf: Any) -> dict[str, int]:
    """Words that read back as the token they were written from, so an answer can be cached."""
    lead = hf.encode("a", add_special_tokens=False)
    words = {}
    for word in COMMON.split():
        *before, token = hf.encode(f"a {word}", add_special_tokens=False)
        if before == lead and token not in hf.all_special_ids:
            words[f" {word}"] = token
    if not words:
        raise ValueError("its tokenizer has no common English word as one token")
    return words
