"""report.html: one file, with its figures inside it."""

from base64 import b64encode
from collections.abc import Iterable
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from valuerl.figures import MISSING, counted, number
from valuerl.reports.drawing import Drawn
from valuerl.reports.results import Group, Results
from valuerl.reports.tables import Table
from valuerl.reports.text import as_text
from valuerl.reports.winners import as_commands, as_toml
from valuerl.settings.recipes import BASELINE

_CHECKPOINTS = {"best": "best evaluated", "recent": "latest not clearly worse", "last": "last"}


class EnvSettings(NamedTuple):
    env: str
    differing: Table
    shared: dict[str, str]


def render_page(
    results: Results, findings: list[str], tables: dict[str, Table], figures: dict[str, Drawn]
) -> str:
    jinja = Environment(
        loader=PackageLoader("valuerl.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters |= {"base64": lambda data: b64encode(data).decode(), "counted": counted}
    records = [record for group in results.groups for record in group.records]
    return jinja.get_template("page.html.jinja").render(
        results=results,
        findings=findings,
        lead=next((name for name in _leads(results) if name in figures), None),
        figures=figures,
        toml=as_toml(results.searches),
        commands=as_commands(results.searches),
        tables={name: table for name, table in tables.items() if table.rows},
        troubled=_troubled_runs(results),
        protocols=_protocols(results),
        notes=_notes(results),
        settings=[_settings(env, groups) for env, groups in results.by_env.items()],
        versions=_merged(record.versions for record in records),
    )


def _leads(results: Results) -> list[str]:
    """The figures that could answer the study's question, best first."""
    looks_again = results.design and len(results.design.looks) > 1
    clipped = all(group.clips_rewards for group in results.groups)
    firsts = ["decisions"] if looks_again else ["clipped_curves"] if clipped else []
    return [*firsts, "baseline", "learning_curves", "final_scores", "training_return", "estimates"]


def _troubled_runs(results: Results) -> Table:
    runs = [run for run in results.runs if run.status != "finished"]
    runs.sort(key=lambda run: (not run.problem, not run.steps))  # The gravest first.
    rows = [
        [r.entry.env, r.entry.variant, str(r.entry.seed), r.status, r.problem, number(r.steps)]
        for r in runs
    ]
    header = ["Environment", "Variant", "Seed", "Status", "Cause", "Steps"]
    return Table("Runs that failed or have not finished", "", header, rows, labels=5)


def _protocols(results: Results) -> Table:
    rows = []
    for group in results.groups:
        if finals := [run.final for run in group.runs if run.final]:
            settings = group.records[0].settings
            rows.append(
                [
                    *(group.env, group.variant),
                    " / ".join(dict.fromkeys(final.protocol for final in finals)),
                    MISSING
                    if settings.builds_on == BASELINE
                    else _CHECKPOINTS[settings.keep if settings.eval_every else "last"],
                    number(sum(len(final.returns) for final in finals)),
                    number(sum(final.capped_episodes for final in finals)),
                ]
            )
    caption = "A capped episode is one that evaluation cut, since the environment didn't end it."
    header = ["Environment", "Variant", "Protocol", "Checkpoint", "Episodes", "Capped"]
    return Table("How the final scores were taken", caption, header, rows, labels=4)


def _notes(results: Results) -> Table:
    rows = []
    for run in results.runs:
        if result := run.result:
            stop = [f"Stopped early, at step {result.steps:,}."] if result.stopped_early else []
            names = [run.entry.env, run.entry.variant, str(run.entry.seed)]
            rows += [[*names, note] for note in result.notes + stop]
    return Table("Notes from the runs", "", ["Environment", "Variant", "Seed", "Note"], rows, 4)


def _settings(env: str, groups: list[Group]) -> EnvSettings:
    by_variant = {
        group.variant: _merged(record.settings.in_use() for record in group.records)
        for group in groups
        if group.records
    }
    names = dict.fromkeys(name for settings in by_variant.values() for name in settings)
    values = {name: [own.get(name, MISSING) for own in by_variant.values()] for name in names}
    shared = {name: row[0] for name, row in values.items() if len(set(row)) == 1}
    differing = {name: row for name, row in values.items() if name not in shared}
    rows = list(zip(by_variant, *differing.values(), strict=True)) if differing else []
    table = Table("Where the variants differ", "", ["Variant", *differing], rows, labels=1)
    return EnvSettings(env, table, shared)


def _merged(mappings: Iterable[dict[str, Any]]) -> dict[str, str]:
    """Each name with every value that it takes."""
    values: dict[str, dict[str, None]] = {}
    for mapping in mappings:
        for name, value in mapping.items():
            values.setdefault(name, {})[as_text(value)] = None
    return {name: ", ".join(texts) for name, texts in values.items()}
