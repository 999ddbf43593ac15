import re
from argparse import ArgumentParser, Namespace
from html.parser import HTMLParser
from itertools import combinations
from random import Random

import pytest

from benchmark.report.figures import save_goodput_figure
from benchmark.report.model import Report, rows_by_workload, spell
from benchmark.report.page import to_html
from benchmark.report.sweep import Sweep
from benchmark.report.terminal import to_text
from benchmark.results import Record, Run, Slo, summarize
from benchmark.workloads.model import Load, Workload
from prefixgate.commands import lab
from prefixgate.errors import UserError
from tests.browser import WIDTHS, fits, open_page


def run(policy="prefix", load=4, seed=0, slowness=0.1, failed=0, workload="chat", **setup):
    random, records = Random(f"{policy} {seed}"), []
    for index in range(load * 10):
        due = index / load
        first = due + slowness * random.lognormvariate(0, 1)
        cached = int(random.uniform(600, 1000) / (1 + slowness)) if index % 3 else 0
        failure = "http 503" if index < failed else None
        worker = f"w{random.randrange(4)}"
        records.append(
            Record(index % 3, due, due, first, first + 0.2, 1000, cached, 20, worker, failure)
        )
    return Run(workload, policy, load, "req/s", seed, summarize(records, Slo(), 0, 10), setup)


def report(*runs, notes=()):
    return Report("simulated", Slo(), list(notes), list(runs))


def sweep(*runs):
    return Sweep(rows_by_workload(runs)["chat"])


def arguments(*words):
    parser = ArgumentParser()
    lab.add_lab_arguments(parser)
    return parser.parse_args(words, Namespace(words=["simulate", *words]))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_seeds_become_one_row_and_only_settings_that_vary_become_columns():
    runs = [
        run(seed=seed, failed=10 * seed, workers=workers, view="exact")
        for workers in (2, 4)
        for seed in (0, 1)
    ]
    title, overview, failures, by_turn, _ = to_text(report(*runs)).split("\n\n")
    head, two, four = overview.splitlines()
    assert title.startswith("chat (simulated, view exact, mean of 2 seeds)\n")
    assert head.split()[:3] == ["policy", "workers", "load"]
    assert (two.split()[1], four.split()[1]) == ("2", "4")
    assert "3.5 ±0.50" in two and "12.5%" in two and failures.endswith("http 503  10 of 80")
    assert by_turn.splitlines()[1].split()[-3:] == ["1", "2", "3"]


def test_the_axis_is_whatever_was_swept():
    assert sweep(run(load=2), run(load=4), run(load=4, workers=8)).axis == "load (req/s)"
    assert sweep(run(workers=2), run(workers=4)).positions == [2, 4]
    caches = sweep(run(cache=100), run(cache=200), run(cache="unbounded"))
    assert (caches.axis, caches.positions) == ("cache", [100, 200])
    assert [line.label for line in caches.lines] == ["prefix", "prefix, unbounded cache"]


def test_the_page_stands_alone_and_keeps_text_as_text():
    name = r"<script>alert(1)</script> $\oops$"
    runs = [run(name, load, workload=name, view=name) for load in (2, 4)]
    page = Page(to_html(report(*runs, run(workload=name, cache="unbounded"), notes=[name])))
    assert page.tags.count("svg") == 4 and "script" not in page.tags
    assert name in page.text
    assert all(link.startswith("#") for link in page.links)


def test_a_run_in_which_everything_failed_is_still_reported():
    failed = report(run(failed=40))
    assert "http 503  40 of 40" in to_text(failed)
    page = Page(to_html(failed))
    assert "40 of 40" in page.text and "nothing to plot" in page.text and "svg" not in page.tags


@pytest.mark.parametrize(("name", "opening"), [("a.png", b"\x89PNG"), ("a.svg", b"<?xml")])
def test_the_goodput_figure_is_saved_alone(tmp_path, name, opening):
    save_goodput_figure([run(cache=1), run(cache=2), run(cache="unbounded")], tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(opening)


def test_published_json_reads_back(tmp_path, capsys):
    lab.publish(report(run(), notes=["A note."]), arguments(f"--json={tmp_path}/r.json"))
    saved = Report.from_json((tmp_path / "r.json").read_text())
    assert saved == report(run(), notes=["A note."])
    assert "A note." in capsys.readouterr().out


def test_numbers_are_short():
    values = [0, 10, 0.012345, 99.99, 440_000]
    assert [spell(value) for value in values] == ["0", "10", "0.0123", "100", "440,000"]


def test_loads_come_from_the_flags_or_the_workload():
    workload = Workload("w", lambda _: iter(()), default_load=Load(3))
    assert lab.read_loads(arguments(), workload) == [Load(3)]
    swept = arguments("--rate", "1", "2", "--concurrency", "8")
    assert lab.read_loads(swept, workload) == [Load(1, 8), Load(2, 8)]
    with pytest.raises(UserError, match="give --rate"):
        lab.read_loads(arguments(), Workload("w", workload.sessions))


@pytest.mark.parametrize(
    "flag", ["--rate=0", "--duration=nan", "--slo-ttft=inf", "--html=/no/such/x", "--plot=a.svgg"]
)
def test_a_bad_value_is_refused(capsys, flag):
    with pytest.raises(SystemExit):
        arguments(flag)
    assert f"argument {flag.split('=')[0]}: " in capsys.readouterr().err


def test_the_winner_leads_and_is_the_bold_row_whoever_it_is():
    runs = [
        run("prefix", 4, slowness=3),
        run("other", 4),
        run("prefix", 8),
        run("other", 8, 1, 0.17),
    ]
    heavy, light = to_text(report(*runs, run(cache="unbounded"))).splitlines()[1:3]
    assert "At 4 req/s: other wins, " in heavy and "times the goodput of prefix" in heavy
    assert "At 8 req/s: prefix ties other on goodput, and wins on mean TTFT" in light
    bold = re.findall(r'class="winner"><td>(\w+)</td><td>(\d)', to_html(report(*runs)))
    assert bold == [("other", "4"), ("prefix", "8")]


def test_late_turns_are_labelled_and_unknown_hits_are_neither_warm_nor_cold():
    def summary(cached):
        records = [Record(turn, 0, 0, 1, 2, 100, cached, 5, failure=None) for turn in range(14)]
        return summarize(records, Slo(), 0, 10)

    assert summary(None).warm_ttft is None and summary(None).cold_ttft is None
    assert " 10+\n" in to_text(report(Run("chat", "prefix", 1, "users", 0, summary(60))))


def test_a_key_stays_out_of_the_command():
    args = arguments()
    args.words, args.api_key = ["bench", "--api-key", "s3cret", "--api-k=s3cret"], "s3cret"
    with lab.reporting(args, "measured", {}) as made:
        assert made.command == "prefixgate bench --api-key KEY --api-k=KEY"


async def test_the_page_can_be_read_at_any_width(tmp_path):
    runs = [
        run(policy, load, failed=load, workers=workers, cache=440_000 * workers)
        for policy in ("prefix", "dynamo-tuned:credit=1,scale=4", "round-robin")
        for load in (2, 4)
        for workers in (8, 12, 16)
    ]
    (file := tmp_path / "report.html").write_text(to_html(report(*runs)))
    texts = "[...document.querySelectorAll('svg')].map(svg => [...svg.querySelectorAll('text')]"
    boxes = texts + ".map(text => text.getBoundingClientRect().toJSON()))"
    async with open_page() as page:
        await page.goto(file.as_uri())
        for width in WIDTHS:
            assert await fits(page, width)
            for plot in await page.evaluate(boxes):
                assert min(min(box["height"], box["width"] * 2) for box in plot) >= 9
                assert not [pair for pair in combinations(plot, 2) if overlap(*pair)]


def overlap(one, other):
    across = min(one["right"], other["right"]) - max(one["left"], other["left"])
    return across > 1 and min(one["bottom"], other["bottom"]) - max(one["top"], other["top"]) > 2
