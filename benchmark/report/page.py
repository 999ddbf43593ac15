"""A report as one HTML page that needs no other file."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from benchmark.report import tables
from benchmark.report.figures import workload_figures
from benchmark.report.findings import findings
from benchmark.report.model import Report, rows_by_workload, shared_setup


def to_html(report: Report) -> str:
    figures, sections = workload_figures(report), []
    for workload, rows in rows_by_workload(report.runs).items():
        found = findings(rows)
        sections.append(
            {
                "name": workload,
                "setup": shared_setup(rows),
                "findings": [finding.text for finding in found],
                "figures": figures[workload],
                "overview": tables.overview(rows),
                "winners": [rows.index(finding.winner) for finding in found if finding.winner],
                "failures": tables.failures(rows),
                "details": filter(None, [tables.hits_by_turn(rows), tables.latencies(rows)]),
            }
        )
    loader = PackageLoader("benchmark.report", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template("page.html").render(report=report, sections=sections)
