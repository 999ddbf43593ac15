"""SGLang."""

from typing import Any

from router.fleet.engines.base import AGENT_PATHS, Adapter, sources_by_rank
from router.scheduling.target import Connector, Gauges
from router.tokenizer.dialect import SGLANG

COUNTERS = ("total_prefill_steps", "decode_moments", "num_used_tokens", "gen_throughput")


class SglangAdapter(Adapter):
    name = "sglang"
    dialect = SGLANG
    salts = True
    continues_chats = True
    cached_count_flag = "--enable-cache-report"
    short_first_advice = (
        "start it with --schedule-policy=shortest-prefill-first "
        "--shortest-prefill-aging-factor=0.25"
    )

    async def describe(self) -> None:
        info = await self.link.json("/server_info")
        capabilities = self.capabilities
        events = info.get("kv_events") or {}
        # With context parallelism, its radix tree has larger blocks than its pages.
        capabilities.block_size = events.get("block_size") or info.get("page_size")
        capabilities.cache_tokens = info.get("max_total_num_tokens")
        capabilities.ranks = [Gauges()] * (
            (info.get("dp_size") or 1) * (info.get("attn_dp_size") or 1)
        )
        if not info.get("enable_cache_report"):
            capabilities.uncounted_paths = {"/v1/responses"}
        # Its cards give the served name where the path should be.
        for model in capabilities.models:
            model.tokenizer = info.get("tokenizer_path") or info.get("model_path") or model.name
        capabilities.short_prefills_first = info.get("schedule_policy") == "shortest-prefill-first"
        if (role := info.get("disaggregation_mode")) in ("prefill", "decode"):
            backend = info.get("disaggregation_transfer_backend")
            capabilities.role = role
            capabilities.connector = Connector(f"sglang {backend}", needs_both_roles=True)
            capabilities.bootstrap_port = info.get("disaggregation_bootstrap_port")
            capabilities.missing_paths |= {*AGENT_PATHS}  # Only chats and completions are paired.
        if info.get("disable_radix_cache") and role == "decode":
            capabilities.lacks.append("--disaggregation-decode-enable-radix-cache")
        elif info.get("disable_radix_cache"):
            capabilities.lacks.append("a radix cache (drop --disable-radix-cache)")
        if events:
            port, replay = events["endpoint_port_base"], events.get("replay_endpoint_port_base")
            capabilities.events = sources_by_rank(port, replay, len(capabilities.ranks))
        else:
            capabilities.lacks.append("--kv-events-config")

    def with_prompt_ids(self, tokens: list[int]) -> dict[str, Any]:
        return {"input_ids": tokens}

    async def check(self) -> None:
        await self.link.get("/ready")  # Its /health generates a token, and takes a second.
        report = await self.link.json("/v1/loads")
        self.capabilities.generation = str(report.get("process_start_time") or "")
        for load in report.get("loads", ()):
            rank, running = load.get("dp_rank") or 0, load.get("num_running_reqs")
            use = (load.get("num_used_tokens") or 0) / (load.get("max_total_num_tokens") or 1)
            self.capabilities.ranks[rank] = Gauges.read(running, load.get("num_waiting_reqs"), use)
            self.capabilities.counters[rank] = [load.get(name) for name in COUNTERS]
