"""Accounts for the answers of APIs other than chat and completions, and edits them."""

from typing import Any

import msgspec

from router.protocol.apis.base import AgentApi, chat_counts, present
from router.protocol.request import Fields, with_fields
from router.protocol.usage import BYTES_PER_TOKEN
from router.proxy.exchange import Exchange
from router.tenants.isolation import TELLING_FIELDS, conceal

ADDED_FIELDS = ("prefix_cached_tokens", "prefix_cached_tokens_estimated", "usage_estimated")


class _Counted(msgspec.Struct):
    usage: Fields | None = None


def edit_whole(exchange: Exchange, body: bytes) -> bytes:
    """An unstreamed answer, as the client gets it."""
    if not isinstance(api := exchange.api, AgentApi):
        return _edit_by_load(exchange, body)
    answer = msgspec.json.decode(body, type=Fields)
    output_estimate = len(str(answer.get("output") or answer.get("content"))) // BYTES_PER_TOKEN
    answer["usage"] = final_usage(exchange, api, answer.get("usage"), output_estimate)
    edit_envelope(exchange, answer)
    return msgspec.json.encode(answer)


def final_usage(exchange: Exchange, api: AgentApi, usage: Any, output_estimate: int) -> Fields:
    reported = api.chat_usage(usage) if usage and isinstance(usage, dict) else None
    counted = _annotated(exchange, reported, output_estimate)
    if reported is None:
        usage = api.own_usage(counted)
    elif exchange.conceal_beyond is not None:
        # Rebuilt, as other counts give the hit away: Anthropic's input_tokens excludes it.
        details = present(output_tokens_details=usage.get("output_tokens_details"))
        usage = api.own_usage(counted) | details
    return {**usage, **{name: counted[name] for name in ADDED_FIELDS if name in counted}}


def early_usage(exchange: Exchange, api: AgentApi, usage: Fields) -> Fields:
    """Usage before a stream's last count. Where hits are concealed, it tells of none."""
    if exchange.conceal_beyond is None:
        return usage
    counted = api.chat_usage(usage)
    return api.own_usage(chat_counts(counted["prompt_tokens"], None, counted["completion_tokens"]))


def edit_envelope(exchange: Exchange, answer: Fields) -> None:
    """Drop what tells of others' hits, and sign a response's ids."""
    assert exchange.placement is not None
    for name in TELLING_FIELDS if exchange.conceal_beyond is not None else ():
        answer.pop(name, None)
    if ids := exchange.response_ids:
        for name in ("id", "previous_response_id"):
            if isinstance(answer.get(name), str):
                answer[name] = ids.sign(answer[name], exchange.placement.target.name)


def _edit_by_load(exchange: Exchange, body: bytes) -> bytes:
    # Some engines answer a rerank with a bare list.
    answer = msgspec.json.decode(body, type=_Counted | list[msgspec.Raw])
    usage = answer.usage if isinstance(answer, _Counted) else None
    counted = _annotated(exchange, usage, 0)
    return with_fields(body, {"usage": counted}) if usage else body


def _annotated(exchange: Exchange, usage: Fields | None, output_estimate: int) -> Fields:
    answer = {"usage": exchange.annotate(usage, output_estimate)}
    if exchange.conceal_beyond is not None:
        conceal(answer, exchange.conceal_beyond)
    return answer["usage"]
