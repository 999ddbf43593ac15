"""The APIs that generate nothing. With no prefix to route by, they go where the load is least."""

import msgspec

from router.apis.codec import Asked, Codec
from router.apis.editor import AnswerEditor, Edits
from router.protocol.errors import ApiError, workers_error
from router.protocol.request import Fields, with_fields
from router.tokenizer.dialect import Habits


class PoolingCodec(Codec):
    """Embeddings, scores and classes, which run the model once over their input."""

    generates = False

    def prompt_fields(self, fields: Fields, habits: Habits) -> None:
        return None

    def editor(self, asked: Asked, edits: Edits) -> AnswerEditor:
        return _UsageEditor(edits)


class UnsaltedCodec(PoolingCodec):
    """A route on which no engine takes a `cache_salt`."""

    salted_by = ()


class TokenizerCodec(UnsaltedCodec):
    """Calls that need only the worker's tokenizer. Their errors are those of the API `errors`."""

    computes = False

    def __init__(self, errors: Codec) -> None:
        self._errors = errors

    def error_body(self, error: ApiError) -> bytes:
        return self._errors.error_body(error)

    def worker_error(self, status: int, body: bytes) -> bytes:
        return self._errors.worker_error(status, body)


class _Counted(msgspec.Struct):
    usage: Fields | None = None
    error: object = None


class _UsageEditor(AnswerEditor):
    def whole(self, body: bytes) -> bytes:
        # Some engines answer a rerank with a bare list.
        answer = msgspec.json.decode(body, type=_Counted | list[msgspec.Raw])
        usage = answer.usage if isinstance(answer, _Counted) else None
        if isinstance(answer, _Counted) and answer.error:
            self.error = workers_error({"error": answer.error})
            return body
        counted = self._annotated(usage, 0)
        return with_fields(body, {"usage": counted}) if usage else body
