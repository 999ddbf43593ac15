"""Keys, tenants and emulated workers for the tests of access."""

from functools import cache
from unittest.mock import patch

from router.tokenizer.model import ModelTokenizer
from tests.support import MODEL, serving
from worker.api.emulation import emulated_apps
from worker.runners.emulated.timing import Profile
from worker.runners.emulated.words import single_token_words
from worker.settings import WorkerOptions

ADMIN_KEY = "planted-admin-key"
LONG = "A long shared opening. " * 100


def key(name):
    return f"planted-key-{name}"


def tenant(name, **limits):
    return {"name": name, "keys": [key(name)], **limits}


def bearer(secret):
    return {"authorization": f"Bearer {secret}"}


def caller(name):
    return bearer(key(name))


ADMIN = bearer(ADMIN_KEY)


words_of = cache(single_token_words)  # Reading a vocabulary would be most of a test's time.


@cache
def smollm():
    return ModelTokenizer.load(MODEL)


def emulated(port=0, tokenizer=None, profile=None, **options):
    """The real worker's server over a runner without weights. It serves the model "mock"."""
    options = WorkerOptions(**{"model": MODEL, "served_name": "mock", **options})
    with patch("worker.api.emulation.single_token_words", words_of):
        (app,) = emulated_apps(options, profile or Profile().faster(20), tokenizer or smollm())
    return serving(app, port)
