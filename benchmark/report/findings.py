"""Who wins where, and by how much."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmark.report.model import Row, grouped, seconds, spell, varying_keys

GOODPUT_TIE = 1.03
TTFT_TIE = 1.1


class Finding(NamedTuple):
    """The outcome at one load on one fleet."""

    text: str
    winner: Row | None


def findings(rows: Sequence[Row]) -> list[Finding]:
    """Goodput decides, and where that ties, mean TTFT."""
    real = [row for row in rows if not row.is_limit]
    keys = [key for key in varying_keys(real) if key != "model"]

    def where(row: Row) -> str:
        settings = (f"{key} {spell(row.arm.setup.get(key))}" for key in keys)
        return ", ".join([f"At {spell(row.arm.load)} {row.arm.load_unit}", *settings])

    points = grouped(real, lambda row: (row.arm.load, *map(row.arm.setup.get, keys))).values()
    return [_judge(where(rivals[0]), rivals) for rivals in points]


def _judge(where: str, rivals: list[Row]) -> Finding:
    best, *others = sorted(rivals, key=_goodput, reverse=True)
    if not _goodput(best):
        return Finding(f"{where}: no request met the SLO.", None)
    if not others:
        share = best.mean(lambda s: s.attainment) or 0
        return Finding(f"{where}: {best.name} met the SLO for {share:.1%} of requests.", None)
    if not (tied := [row for row in others if _ties(row, best)]):
        second = others[0]
        lead = (
            f"{_goodput(best) / _goodput(second):.2f} times the goodput of {second.name}"
            if _goodput(second)
            else "as no other met the SLO at all"
        )
        return Finding(f"{where}: {best.name} wins, {lead}.", best)
    first, second, *_ = sorted([best, *tied], key=_ttft)
    if _ttft(second) > TTFT_TIE * _ttft(first):
        times = f"{seconds(_ttft(first))} against {seconds(_ttft(second))}"
        verdict = f"{first.name} ties {second.name} on goodput, and wins on mean TTFT"
        return Finding(f"{where}: {verdict}, {times}.", first)
    return Finding(f"{where}: {first.name} and {second.name} tie.", None)


def _ties(row: Row, best: Row) -> bool:
    """Within a few percent, or within what the seeds differ by."""
    theirs, ours = (each.values(lambda s: s.goodput) for each in (row, best))
    overlap = min(len(theirs), len(ours)) > 1 and max(theirs) >= min(ours) > 0
    return overlap or _goodput(row) * GOODPUT_TIE >= _goodput(best)


def _goodput(row: Row) -> float:
    return row.mean(lambda s: s.goodput) or 0


def _ttft(row: Row) -> float:
    return row.mean(lambda s: s.ttft.mean if s.ttft else None) or 0
