"""One adapter an engine, chosen by what a worker says of its models."""

import msgspec

from router.fleet.engines.base import Adapter, Card, Link
from router.fleet.engines.llama_cpp import LlamaCppAdapter
from router.fleet.engines.lmdeploy import LmdeployAdapter
from router.fleet.engines.prefixgate import PrefixgateAdapter
from router.fleet.engines.sglang import SglangAdapter
from router.fleet.engines.vllm import VllmAdapter

ENGINES = {
    engine.name: engine
    for engine in (PrefixgateAdapter, VllmAdapter, SglangAdapter, LmdeployAdapter, LlamaCppAdapter)
}


class _Listing(msgspec.Struct):
    data: list[Card] = []


async def recognise(link: Link) -> Adapter:
    listing = await link.get("/v1/models")
    cards = msgspec.json.decode(listing, type=_Listing).data if listing else []
    owner = str(cards[0].get("owned_by")) if cards else ""
    engine = ENGINES.get(owner, Adapter)(link, cards)
    await engine.describe()
    return engine
