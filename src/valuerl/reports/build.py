"""Writing the report of a run or a study."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from valuerl.errors import UsageError
from valuerl.reports.analysis import analyse
from valuerl.reports.charts import charts
from valuerl.reports.drawing import draw
from valuerl.reports.findings import findings
from valuerl.reports.page import render_page
from valuerl.reports.reading import read_results
from valuerl.reports.sheets import as_csv, sheets, summary_rows
from valuerl.reports.tables import tables
from valuerl.runs.folder import PathLike, RunFolder
from valuerl.runs.storage import replacing, writing


@dataclass(frozen=True)
class Report:
    page: Path
    summary: list[dict[str, Any]] = field(repr=False)  # The rows of summary.csv.
    findings: list[str]


def report(path: PathLike, out: PathLike | None = None) -> Report:
    """Report on a run or a study, finished or not, in its own folder or in `out`."""
    source = Path(path).expanduser()
    results = read_results(source)
    home = source if out is None else Path(out).expanduser()
    # A run's own logs have names that the report uses too.
    folder = home / "report" if RunFolder(home).record_file.exists() else home
    _make_folders(folder / "figures", folder / "tables")

    analysis = analyse(results)
    for name, sheet in sheets(analysis).items():
        _replace(folder / f"{name}.csv", None if sheet is None else as_csv(sheet))
    all_tables = tables(analysis)
    for name, table in all_tables.items():
        _replace(folder / "tables" / f"{name}.md", table.markdown() if table.rows else None)
        _replace(folder / "tables" / f"{name}.tex", table.latex() if table.rows else None)
    figures = {}
    for name, chart in charts(analysis).items():
        if chart.panels:
            figures[name] = draw(chart, results.variants)
        _replace(folder / "figures" / f"{name}.png", figures[name].png if chart.panels else None)
        _replace(folder / "figures" / f"{name}.pdf", figures[name].pdf if chart.panels else None)
    statements, page = findings(analysis), home / "report.html"
    _replace(page, render_page(results, statements, all_tables, figures))
    return Report(page.absolute(), summary_rows(analysis), statements)


def _make_folders(*folders: Path) -> None:
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Can't make the folder {error.filename}: {error.strerror}.") from None


def _replace(path: Path, content: str | bytes | None) -> None:
    """None removes what an earlier report left under this name."""
    if content is None:
        with writing(path):
            path.unlink(missing_ok=True)
    else:
        with replacing(path) as partial:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
