"""Text for the tokenizer's tests."""

import random

WORDS = ["the", "cat", "sat", "on", "a", "warm", "cache,", "and", "it's", "2048", "tokens.\n"]
FRAGMENTS = [
    *WORDS,
    *("the cat", "a b", "1 2", "I'LL", "'S", "'re", "x_y", "...", ".", "<", ">", "\x00", "\x1c"),
    *(" ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\x0b", "\x85", "\xa0", "\u3000", "▁"),
    *("<s>", "</s>", "<|im_end|>", "<|im_start|>", "<|endoftext|>", "<extra_id_1>", "<|im_"),
    *("é", "e\u0301", "\u0301", "ﬁ", "²", "\u2019s", "\u2014", "\u2026", "🙂", "\u200d"),
    *("İ", "\u0131", "\u017f", "ß", "½", "º", "µ", "°", "€", "™", "\xad", "\u2192", "\xd7"),
    *("你好", "世界。", "好\uff0c", "да нет", "한 글", "ก\u0e33"),
]


def prose(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def chat(turns, words=60, seed=0):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": prose(f"{seed}.{n}", words)} for n in range(turns)]
