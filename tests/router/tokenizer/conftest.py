"""Real tokenizers, and small trained ones shaped like the families that are not downloaded."""

import json
import random
from functools import cache

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from router.tokenizer.encoders import TextEncoder
from router.tokenizer.model import ModelTokenizer
from tests.router.tokenizer.samples import FRAGMENTS, prose

TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
PUBLISHED = {
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "t5": "google-t5/t5-small",
}


def train(splitter, alphabet=()):
    rng = random.Random(0)
    corpus = [prose(0, 2000), *("".join(rng.choices(FRAGMENTS, k=30)) for _ in range(200))]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([text.replace("<", "") for text in corpus], trainer)
    return backend


def wrap(backend, **token_options):
    options = {"normalized": False, "special": True} | token_options
    bos, eos = AddedToken("<s>", **options), AddedToken("</s>", **options)
    backend.add_special_tokens([bos, eos])
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=eos)


def llama(scheme="first", merges_words=False, **token_options):
    """SentencePiece BPE with byte fallback. No `scheme` gives the legacy normalizer instead."""
    trained = json.loads(train(pre.Metaspace(split=not merges_words)).to_str())["model"]
    tokens = [*trained["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {token: number for number, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocab, list(map(tuple, trained["merges"])), byte_fallback=True))
    if scheme:
        backend.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme, split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    return wrap(backend, **token_options)


def byte_level(*splitters, added=(), **token_options):
    backend = train(pre.Sequence(list(splitters)), pre.ByteLevel.alphabet())
    backend.normalizer = normalizers.NFC()
    backend.add_tokens([AddedToken(text, normalized=False) for text in added])
    return wrap(backend, **token_options)


def split_by(pattern, **options):
    to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    return byte_level(pre.Split(Regex(pattern), "isolated"), to_bytes, **options)


TRAINED = {
    "llama": llama,
    "llama-always": lambda: llama("always"),
    "llama-legacy": lambda: llama(None),
    "llama-normalized": lambda: llama(None, normalized=True),
    "llama-rstrip": lambda: llama(rstrip=True),
    "llama-phrases": lambda: llama(merges_words=True),
    "qwen": lambda: split_by(PRETOKENIZE_REGEX, added=["  ", "<s>>"]),
    "qwen-accents": lambda: split_by(
        PRETOKENIZE_REGEX.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
    ),
    "llama3": lambda: split_by(PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")),
    "prefix-space": lambda: byte_level(pre.Digits(individual_digits=True), pre.ByteLevel()),
    "lstrip": lambda: byte_level(pre.ByteLevel(add_prefix_space=False), lstrip=True),
    "single-word": lambda: byte_level(pre.ByteLevel(add_prefix_space=False), single_word=True),
    "overlapping": lambda: split_by(PRETOKENIZE_REGEX, added=["the cat", ".</s"]),
    "unknown-pattern": lambda: split_by(r"(?m).{1,7}"),
}


@pytest.fixture(scope="session")
def tokenizer_named():
    @cache
    def load(name):
        hf = TRAINED[name]() if name in TRAINED else AutoTokenizer.from_pretrained(PUBLISHED[name])
        hf.chat_template = hf.chat_template or TEMPLATE
        return ModelTokenizer(hf)

    return load


@pytest.fixture(scope="session", params=[*PUBLISHED, *TRAINED])
def any_tokenizer(request, tokenizer_named):
    return tokenizer_named(request.param)


@pytest.fixture
def smollm(tokenizer_named):
    return tokenizer_named("smollm")


@pytest.fixture
def with_template():
    def build(template):
        hf = llama()
        hf.chat_template = template
        return ModelTokenizer(hf)

    return build


@pytest.fixture
def encoded(monkeypatch):
    """The length of every piece of text that is really tokenized."""
    lengths, encode = [], TextEncoder.encode

    def counting(self, piece, *options):
        lengths.append(len(piece))
        return encode(self, piece, *options)

    monkeypatch.setattr(TextEncoder, "encode", counting)
    return lengths
