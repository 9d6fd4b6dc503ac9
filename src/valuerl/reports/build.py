"""Writing the report of a run or a study."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from valuerl.reports.against import against_tables
from valuerl.reports.analysis import analyse
from valuerl.reports.charts import charts
from valuerl.reports.drawing import draw
from valuerl.reports.files import write_report
from valuerl.reports.findings import findings
from valuerl.reports.page import render_page
from valuerl.reports.reading import read_results
from valuerl.reports.recognition import PAGE
from valuerl.reports.searches import setting_table, trial_table
from valuerl.reports.sheets import as_csv, decision_rows, sheets, summary_rows
from valuerl.reports.tables import tables
from valuerl.reports.verdicts import verdict_table
from valuerl.reports.winners import BEST, as_toml
from valuerl.storage.folder import PathLike, RunFolder


@dataclass(frozen=True)
class Report:
    page: Path
    summary: list[dict[str, Any]] = field(repr=False)  # The rows of summary.csv.
    findings: list[str]
    decisions: list[dict[str, Any]] = field(repr=False)  # The rows of decisions.csv.
    best: dict[str, dict[str, Any]] = field(repr=False)  # Each variant's winning settings.


def report(path: PathLike, out: PathLike | None = None) -> Report:
    """Report on a run or a study, finished or not, in its own folder or in `out`."""
    source = Path(path).expanduser()
    results = read_results(source)
    home = source if out is None else Path(out).expanduser()
    # A run's own logs have names that the report uses too.
    folder = "report/" if RunFolder(home).record_file.exists() else ""

    analysis = analyse(results)
    statements, all_charts = findings(analysis), charts(analysis)
    all_tables = (
        tables(analysis)
        | against_tables(results)
        | {
            "decisions": verdict_table(analysis),
            "search": setting_table(results.searches),
            "trials": trial_table(results.searches),
        }
    )
    figures = {name: draw(c, results.variants) for name, c in all_charts.items() if c.panels}
    files: dict[str, bytes | None] = {
        PAGE: render_page(results, statements, all_tables, figures).encode(),
        f"{folder}{BEST}": as_toml(results.searches).encode() or None,
    }
    for name, sheet in sheets(analysis).items():
        files[f"{folder}{name}.csv"] = None if sheet is None else as_csv(sheet).encode()
    for name, table in all_tables.items():
        files[f"{folder}tables/{name}.md"] = table.markdown().encode() if table.rows else None
        files[f"{folder}tables/{name}.tex"] = table.latex().encode() if table.rows else None
    for name in all_charts:
        files[f"{folder}figures/{name}.png"] = figures[name].png if name in figures else None
        files[f"{folder}figures/{name}.pdf"] = figures[name].pdf if name in figures else None
    write_report(home, files)
    best = {search.variant: search.best for search in results.searches if search.best}
    return Report(
        (home / PAGE).absolute(), summary_rows(analysis), statements, decision_rows(analysis), best
    )
