"""Short prefills go first, and long ones still get their turn."""

from tests.worker.test_scheduler import Bench
from worker.engine.order import MOST_OVERTAKEN, OLDEST_SHARE
from worker.settings import WorkerOptions

BY_DEFAULT = WorkerOptions(model="any").order == "prefix"


def test_a_warm_request_passes_a_long_prompt_that_has_begun():
    bench = Bench(pages=400, by_prefix=BY_DEFAULT)
    bench.prefill_cost([1] * 400)
    cold = bench.add([2] * 800)
    bench.step()
    warm = bench.add([1] * 405)
    bench.step()
    assert warm in bench.ends and cold not in bench.ends


def test_a_long_prompt_keeps_its_share_of_steps_that_short_ones_could_fill():
    bench = Bench(pages=400, by_prefix=BY_DEFAULT)
    cold = bench.add([1] * 400)
    for step in range(int(400 / 16 / OLDEST_SHARE)):
        bench.step()
        for number in range(4):
            bench.add([2 + 4 * step + number] * 6)
    assert cold in bench.ends


def test_a_cold_request_is_overtaken_only_so_often():
    bench = Bench(max_running=1, by_prefix=BY_DEFAULT)
    bench.prefill_cost([1] * 9)
    cold = bench.add([2] * 9)
    warm = [bench.add([1] * 9) for _ in range(2 * MOST_OVERTAKEN)]
    bench.drain()
    assert sum(bench.ends[sequence] < bench.ends[cold] for sequence in warm) == MOST_OVERTAKEN
