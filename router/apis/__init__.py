"""One codec for each API that the gateway routes, by path.

No other path reaches a worker, so neither does any of an engine's admin routes.
"""

from router.apis.audio import SpeechCodec, TranscriptionCodec
from router.apis.chat import ChatCodec, CompletionsCodec
from router.apis.codec import Codec
from router.apis.messages.codec import CountTokensCodec, MessagesCodec
from router.apis.promptless import PoolingCodec, TokenizerCodec, UnsaltedCodec
from router.apis.responses.codec import ResponsesCodec

CODECS: dict[str, Codec] = {
    "/v1/chat/completions": ChatCodec(),
    "/v1/completions": CompletionsCodec(),
    "/v1/responses": ResponsesCodec(),
    "/v1/messages": MessagesCodec(),
    "/v1/messages/count_tokens": CountTokensCodec(),
    **dict.fromkeys(("/v1/embeddings", "/rerank", "/v1/rerank", "/v2/rerank"), PoolingCodec()),
    **dict.fromkeys(
        ("/score", "/v1/score", "/classify", "/v1/classify", "/pooling"), PoolingCodec()
    ),
    "/v2/embed": UnsaltedCodec(),
    "/v1/audio/speech": SpeechCodec(),
    **dict.fromkeys(("/v1/audio/transcriptions", "/v1/audio/translations"), TranscriptionCodec()),
    **dict.fromkeys(("/tokenize", "/detokenize"), TokenizerCodec(errors=ChatCodec())),
}
