"""The engine's counts, for Prometheus and for the log."""

import asyncio
import logging
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from worker.engine.loop import Engine

logger = logging.getLogger(__name__)


class EngineCollector(Collector):
    """Reads the engine when scraped, so that a step pays nothing for metrics."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine, scheduler = self._engine, self._engine.scheduler
        info = scheduler.info()
        loaded = engine.tiers.loaded_pages * scheduler.block_size
        counters = [
            ("prompt_tokens", "Prompt tokens of started sequences.", engine.prompt_tokens),
            ("cached_tokens", "Prompt tokens served from the cache.", engine.cached_tokens),
            ("prefilled_tokens", "Tokens computed in prefill.", scheduler.prefilled_tokens),
            ("generated_tokens", "Tokens generated.", engine.generated_tokens),
            ("preemptions", "Sequences set back for lack of pages.", scheduler.preemptions),
            ("loaded_tokens", "Tokens brought back from host memory or disk.", loaded),
            ("steps", "Steps of the model.", scheduler.steps),
        ]
        gauges = [
            ("running", "Sequences being computed.", info.running),
            ("waiting", "Sequences in the queue.", info.waiting),
            ("used_tokens", "Cache locked by running sequences and pins.", info.used_tokens),
            ("pinned_tokens", "Cache set aside for pins.", engine.pinned_tokens),
            ("cache_tokens", "The cache's size.", info.cache_tokens),
        ]
        for name, meaning, value in counters:
            yield CounterMetricFamily(f"prefixgate_worker_{name}", meaning, value)
        for name, meaning, value in gauges:
            yield GaugeMetricFamily(f"prefixgate_worker_{name}", meaning, value)


async def log_activity(engine: Engine, interval: float) -> None:
    """Log a line for each interval in which the engine did something."""
    before = (0, 0, 0)
    while True:
        await asyncio.sleep(interval)
        now = (engine.prompt_tokens, engine.cached_tokens, engine.generated_tokens)
        prompt, cached, generated = (new - old for new, old in zip(now, before, strict=True))
        before = now
        if prompt or generated:
            logger.info(
                "Last %g s: hit rate %s of %d prompt tokens, %d generated; %d running, %d waiting",
                interval,
                f"{cached / prompt:.1%}" if prompt else "-",
                prompt,
                generated,
                engine.scheduler.running,
                len(engine.scheduler.waiting),
            )
