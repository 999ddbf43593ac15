"""A report as one HTML page that needs no other file."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from benchmark.report import tables
from benchmark.report.figures import workload_figures
from benchmark.report.model import OURS, Report, rows_by_workload, shared_setup


def to_html(report: Report) -> str:
    figures = workload_figures(report)
    sections = [
        {
            "name": workload,
            "setup": shared_setup(rows),
            "figure": figures[workload],
            "overview": tables.overview(rows),
            "details": filter(None, [tables.hits_by_turn(rows), tables.latencies(rows)]),
        }
        for workload, rows in rows_by_workload(report.runs).items()
    ]
    loader = PackageLoader("benchmark.report", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template("page.html").render(report=report, sections=sections, ours=OURS)
