"""vLLM."""

from router.fleet.engines.base import Adapter, EventSource, Unwell
from router.scheduling.target import Connector, Gauges
from router.tokenizer.dialect import VLLM

RUNNING = "vllm:num_requests_running"
WAITING = "vllm:num_requests_waiting"
CACHE_USE = "vllm:kv_cache_usage_perc"
GENERATED = "vllm:generation_tokens_total"
PROMPTED = "vllm:prompt_tokens_total"
BY_RANK = (RUNNING, WAITING, CACHE_USE, GENERATED, PROMPTED)
SLEEP = "vllm:engine_sleep_state"
CACHE_CONFIG = "vllm:cache_config_info"
NIXL = "vllm:nixl_xfer_time_seconds_count"
STARTED = "process_start_time_seconds"


class VllmAdapter(Adapter):
    name = "vllm"
    dialect = VLLM
    salts = True
    continues_chats = True
    cached_count_flag = "--enable-prompt-tokens-details"
    short_first_advice = (
        "start it with --long-prefill-token-threshold=2048, and set its short_prefills_first"
    )

    async def describe(self) -> None:
        capabilities = self.capabilities
        samples = await self.link.metrics(CACHE_CONFIG, NIXL)
        for config, _ in samples[CACHE_CONFIG][:1]:
            sizes = {name: int(value) for name, value in config.items() if value.isdecimal()}
            capabilities.block_size = sizes.get("cache_hit_alignment_tokens") or sizes.get(
                "block_size"
            )
            in_blocks = sizes.get("num_gpu_blocks", 0) * sizes.get("block_size", 0)
            capabilities.cache_tokens = sizes.get("kv_cache_size_tokens") or in_blocks or None
            if samples[NIXL]:  # The engines compare the rest when they first meet.
                layout = capabilities.base_model, config.get("cache_dtype"), capabilities.block_size
                capabilities.connector = Connector(f"vllm {layout}")
            if config.get("enable_prefix_caching") == "False":
                capabilities.lacks.append("--enable-prefix-caching")
        by_rank = await self.link.json("/kv_event_sources")
        sources = [by_rank[rank] for rank in sorted(by_rank, key=int)]
        capabilities.events = [
            EventSource(source["endpoint"], source.get("replay_endpoint"))
            for source in sources
            if source.get("enable_kv_cache_events") and source.get("publisher") == "zmq"
        ]
        if not capabilities.events:
            capabilities.lacks.append("--kv-events-config")

    async def check(self) -> None:
        await super().check()
        samples = await self.link.metrics(*BY_RANK, SLEEP, STARTED)
        if any(value and state.get("sleep_state") != "awake" for state, value in samples[SLEEP]):
            raise Unwell("it is asleep")
        running, waiting, use, generated, prompted = (
            {int(labels.get("engine", 0)): value for labels, value in samples[name]}
            for name in BY_RANK
        )
        ranks = sorted(running) or [0]
        self.capabilities.ranks = [
            Gauges.read(running.get(rank), waiting.get(rank), use.get(rank)) for rank in ranks
        ]
        # Between the chunks of a long prefill, only the cache's use moves.
        self.capabilities.counters = {
            place: (generated[rank], prompted.get(rank), use.get(rank))
            for place, rank in enumerate(ranks)
            if rank in generated
        }
        self.capabilities.generation = "".join(str(started) for _, started in samples[STARTED])
