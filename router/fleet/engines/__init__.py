"""One adapter an engine, chosen by what a worker says of its models."""

import msgspec

from router.fleet.engines.base import Card, Engine, Link
from router.fleet.engines.llama_cpp import LlamaCpp
from router.fleet.engines.lmdeploy import LMDeploy
from router.fleet.engines.prefixgate import Prefixgate
from router.fleet.engines.sglang import Sglang
from router.fleet.engines.vllm import Vllm

ENGINES = {engine.name: engine for engine in (Prefixgate, Vllm, Sglang, LMDeploy, LlamaCpp)}


class _Listing(msgspec.Struct):
    data: list[Card] = []


async def recognise(link: Link) -> Engine:
    listing = await link.get("/v1/models")
    cards = msgspec.json.decode(listing, type=_Listing).data if listing else []
    owner = str(cards[0].get("owned_by")) if cards else ""
    engine = ENGINES.get(owner, Engine)(link, cards)
    await engine.describe()
    return engine
