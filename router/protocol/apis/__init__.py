"""The APIs that the gateway routes, by path."""

from router.protocol.apis.base import Api, ByLoad, Completions
from router.protocol.apis.messages import Messages
from router.protocol.apis.responses import Responses

APIS: dict[str, Api] = {
    "/v1/chat/completions": Api(),
    "/v1/completions": Completions(),
    "/v1/responses": Responses(),
    "/v1/messages": Messages(),
    "/v1/messages/count_tokens": ByLoad(errors=Messages()),
    **dict.fromkeys(("/v1/embeddings", "/rerank", "/v1/rerank", "/v2/rerank"), ByLoad(("vllm",))),
    **dict.fromkeys(("/tokenize", "/detokenize"), ByLoad()),
}
