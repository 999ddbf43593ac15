"""SGLang."""

from router.fleet.engines.base import Engine, sources_by_rank
from router.scheduling.ledger import Gauges
from router.tokenizer.dialect import SGLANG


class Sglang(Engine):
    name = "sglang"
    dialect = SGLANG
    salts = True
    cached_count_flag = "--enable-cache-report"

    async def describe(self) -> None:
        info = await self.link.json("/server_info") or await self.link.json("/get_server_info")
        facts = self.facts
        facts.block_size = info.get("page_size")
        facts.cache_tokens = info.get("max_total_num_tokens")
        facts.ranks = [Gauges()] * (info.get("dp_size") or 1)
        for model in facts.models:  # Its cards give the served name where the path should be.
            model.tokenizer = info.get("tokenizer_path") or info.get("model_path") or model.name
        if info.get("disable_radix_cache"):
            facts.lacks.append("a radix cache (drop --disable-radix-cache)")
        if events := info.get("kv_events"):
            port, replay = events["endpoint_port_base"], events.get("replay_endpoint_port_base")
            facts.events = sources_by_rank(port, replay, len(facts.ranks))
        else:
            facts.lacks.append("--kv-events-config")

    async def check(self) -> None:
        # Its /health generates a token and takes a second, so that is for old versions only.
        if await self.link.get("/ready") is None:
            await super().check()
        report = await self.link.json("/v1/loads")
        self.facts.generation = str(report.get("process_start_time") or "")
        for load in report.get("loads", ()):
            use = load["num_used_tokens"] / max(load["max_total_num_tokens"], 1)
            gauges = Gauges(load["num_running_reqs"], load["num_waiting_reqs"], use)
            self.facts.ranks[load.get("dp_rank") or 0] = gauges
