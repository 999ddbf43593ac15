"""A report as plain text."""

from benchmark.report import columns, tables
from benchmark.report.findings import findings
from benchmark.report.model import Report, Row, rows_by_workload, shared_setup

DETAILED_ROWS = 12
"""With more rows than this, the terminal gets only the overview."""


def to_text(report: Report) -> str:
    blocks = []
    for workload, rows in rows_by_workload(report.runs).items():
        about = ", ".join(filter(None, [report.kind, shared_setup(rows)]))
        found = [columns.printable(finding.text) for finding in findings(rows)]
        blocks.append("\n".join([f"{workload} ({about})", *found]))
        blocks += [_aligned(table) for table in _tables(rows) if table and table.body]
    conditions = [f"{name}: {value}" for name, value in report.conditions.items()]
    closing = map(columns.printable, [report.goal, *conditions, *report.notes])
    return "\n\n".join([*blocks, "\n".join(closing)])


def _tables(rows: list[Row]) -> list[tables.Table | None]:
    return [
        tables.overview(rows),
        tables.failures(rows),
        tables.hits_by_turn(rows) if len(rows) <= DETAILED_ROWS else None,
        tables.latencies(rows) if len(rows) == 1 else None,
    ]


def _aligned(table: tables.Table) -> str:
    lines = columns.table(table.head, table.body, figures=table.head[1:])
    return "\n".join(filter(None, [table.title, lines]))
