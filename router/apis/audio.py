"""The audio routes. They go where the load is least, and their answers pass unchanged."""

import re

import msgspec

from router.apis.codec import Asked
from router.apis.editor import AnswerEditor, Edits
from router.apis.promptless import UnsaltedCodec
from router.protocol.errors import workers_error
from router.protocol.request import ABSENT, Fields
from router.protocol.sse import event_data, split_events

AUDIO_BYTES_PER_TOKEN = 1000
"""A guess between compressed and raw audio, at some 25 tokens a second."""

_is_last = re.compile(rb'^\[DONE\]$|"type":\s*"(?:transcript\.text|speech\.audio)\.done"').search
_is_error = re.compile(rb'\{\s*"error"\s*:\s*[{"]').match


class SpeechCodec(UnsaltedCodec):
    """`/v1/audio/speech`."""

    in_batches = False

    def editor(self, asked: Asked, edits: Edits) -> AnswerEditor:
        return _AudioEditor(edits)


class TranscriptionCodec(SpeechCodec):
    """`/v1/audio/transcriptions` and `/v1/audio/translations`."""

    takes_form = True

    def read(self, fields: Fields) -> Asked:
        # In a form it is JSON in a string, where steering fields would not be found.
        return Asked(streamed=fields.get("stream") == "true", changes={"vllm_xargs": ABSENT})

    def guess_tokens(self, body: bytes) -> int:
        return len(body) // AUDIO_BYTES_PER_TOKEN


class _AudioEditor(AnswerEditor):
    def whole(self, body: bytes) -> bytes:
        return self.unread(body)

    def feed(self, read: bytes) -> bytes:
        passed = []
        for event in split_events(self.framer.feed(read)):
            if _is_error(data := event_data(event)):
                self.error = workers_error(msgspec.json.decode(data))
                break
            passed.append(event)
            self.events += bool(data)
            if _is_last(data):
                self.closed = True
                self._annotated(None, self.events)
                break
        self.has_output = bool(self.events)
        return b"".join(passed)
