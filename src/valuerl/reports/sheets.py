"""The report's CSV files."""

from typing import Any

import pandas as pd

from valuerl.figures import Estimate
from valuerl.reports.analysis import Analysis, Summary
from valuerl.reports.comparisons import Comparison, Pairing
from valuerl.reports.decisions import Decision
from valuerl.reports.estimates import deviation
from valuerl.reports.manifest import Search
from valuerl.reports.results import SeedRun
from valuerl.reports.text import as_text, for_csv
from valuerl.storage.logs import COLUMNS

Row = dict[str, Any]
_TEXT_COLUMNS = (
    *("env", "envs", "against_env", "variant", "versus", "against", "winner"),
    *("protocol", "folder", "error"),
)


def sheets(analysis: Analysis) -> dict[str, pd.DataFrame | None]:
    """Each file by name. None stands for one that this report has no use for."""
    runs = analysis.results.runs
    optional = {
        "decisions": decision_rows(analysis),
        "trials": [row for search in analysis.results.searches for row in _trial_rows(search)],
        "robustness": [row for run in runs for row in _robustness_rows(run)],
        "comparisons": [_comparison_row(comparison) for comparison in analysis.comparisons],
        "improvement": [
            _pairing_cells(pairing) | _estimate_cells("probability", estimate)
            for pairing, estimate in analysis.improvements
        ],
        "pooled": [
            {"variant": p.variant, "envs": "; ".join(p.envs), "runs": p.runs}
            | _estimate_cells("normalised_iqm", p.iqm)
            for p in analysis.pooled
        ],
    }
    return {
        "summary": pd.DataFrame(summary_rows(analysis)),
        "scores": pd.DataFrame(map(_score_row, runs)),
        "curves": _joined_logs(runs, "evaluations"),
        "training": _joined_logs(runs, "training"),
        **{name: pd.DataFrame(rows) if rows else None for name, rows in optional.items()},
    }


def summary_rows(analysis: Analysis) -> list[Row]:
    """Nothing here depends on the clock, so equal runs give equal rows. Missing is None."""
    return [_with_none(_summary_row(summary)) for summary in analysis.summaries]


def decision_rows(analysis: Analysis) -> list[Row]:
    return [_with_none(_decision_row(decision)) for decision in analysis.decisions]


def as_csv(sheet: pd.DataFrame) -> str:
    escaped = {
        column: sheet[column].map({name: for_csv(name) for name in sheet[column].dropna().unique()})
        for column in _TEXT_COLUMNS
        if column in sheet
    }
    # Counts are most of a log's cells, and integers are written several times faster.
    floats = sheet.select_dtypes(float)
    counts = floats.columns[((floats == floats.round()) & (floats.abs() < 1e10)).all()]
    sheet = sheet.astype(dict.fromkeys(counts, int)).assign(**escaped)
    return sheet.to_csv(index=False, float_format="%.10g", lineterminator="\n")


def _with_none(row: Row) -> Row:
    return {name: None if pd.isna(cell) else cell for name, cell in row.items()}


def _decision_row(decision: Decision) -> Row:
    question = decision.question
    return {
        "env": question.env,
        "variant": question.variant,
        "against": question.against,
        "measure": question.measure,
        "seeds": decision.seeds,
        **_estimate_cells("difference", decision.difference),
        "verdict": decision.verdict,
        "margin": question.margin,
        "against_env": question.against_env,
    }


def _trial_rows(search: Search) -> list[Row]:
    return [
        {"env": env, "variant": search.variant, "trial": number}
        | run.model_dump(include={"state", "error", "steps", "score"})
        | {"folder": run.entry and run.entry.folder}
        | {f"search.{name}": _setting_cell(value) for name, value in trial.settings.items()}
        for number, trial in enumerate(search.trials)
        for env, run in trial.runs.items()
    ]


def _setting_cell(value: Any) -> Any:
    return value if isinstance(value, int | float) else for_csv(as_text(value))


def _summary_row(summary: Summary) -> Row:
    group = summary.group
    finals = [run.final for run in group.runs if run.final]
    return {
        "env": group.env,
        "variant": group.variant,
        "seeds": len(group.runs),
        "finished": len(group.finished),
        "failed": sum(run.status in ("failed", "damaged") for run in group.runs),
        "steps": max((record.settings.steps for record in group.records), default=None),
        "final_episodes": sum(len(final.returns) for final in finals),
        "capped_episodes": sum(final.capped_episodes for final in finals),
        **_estimate_cells("final_return", summary.final_return),
        "final_return_std": summary.final_deviation,
        **_estimate_cells("final_iqm", summary.final_iqm),
        **_estimate_cells("final_clipped_return", summary.final_clipped_return),
        **_estimate_cells("q_bias", summary.q_bias),
        "solved_at": group.solved_at,
        "solved": summary.solved,
        "unsolved": None if summary.solved is None else len(group.solvers) - summary.solved,
        "median_steps_to_solve": summary.median_steps_to_solve,
        "protocol": " / ".join(dict.fromkeys(final.protocol for final in finals)) or None,
    }


def _score_row(run: SeedRun) -> Row:
    final, result, solve = run.final, run.result, run.solve
    return _run_cells(run) | {
        "status": run.status,
        "steps": run.steps,
        "policy_step": result and result.policy_step,
        "final_episodes": final and len(final.returns),
        "capped_episodes": final and final.capped_episodes,
        "final_return": final and final.mean_return,
        "final_clipped_return": final and final.mean_clipped_return,
        "q_bias": final and final.q_bias,
        "q_bias_share": final and final.q_bias_share,
        "steps_to_solve": solve and solve.step,
        "seconds_to_solve": solve and solve.seconds,
        "wall_seconds": result and result.wall_seconds,
        "folder": run.entry.folder,
    }


def _robustness_rows(run: SeedRun) -> list[Row]:
    return [
        _run_cells(run)
        | {
            "kind": kind,
            "level": level,
            "episodes": len(scored.returns),
            "capped_episodes": scored.capped_episodes,
            "mean_return": scored.mean_return,
            "std_return": deviation(scored.returns),
            "mean_clipped_return": scored.mean_clipped_return,
        }
        for (kind, level), scored in run.sweep.items()
    ]


def _comparison_row(comparison: Comparison) -> Row:
    mean, versus_mean = comparison.pairing.means
    return _pairing_cells(comparison.pairing) | {
        "measure": comparison.measure.name,
        "mean": mean,
        "versus_mean": versus_mean,
        "p": comparison.outcome and comparison.outcome.p,
        "adjusted_p": comparison.adjusted_p,
        "verdict": comparison.verdict,
        "winner": comparison.winner,
        **_estimate_cells("probability", comparison.probability),
    }


def _joined_logs(runs: list[SeedRun], log: str) -> pd.DataFrame:
    logged = [run for run in runs if log in run.logs]
    if not logged:
        return pd.DataFrame(columns=["env", "variant", "seed", *COLUMNS[log].split()])
    logs = [run.logs[log] for run in logged]
    owners = pd.DataFrame(map(_run_cells, logged))
    owners = owners.loc[owners.index.repeat([len(rows) for rows in logs])]
    return owners.reset_index(drop=True).join(pd.concat(logs, ignore_index=True))


def _run_cells(run: SeedRun) -> Row:
    return {"env": run.entry.env, "variant": run.entry.variant, "seed": run.entry.seed}


def _pairing_cells(pairing: Pairing) -> Row:
    return {
        "envs": "; ".join(pairing.samples),
        "variant": pairing.first,
        "versus": pairing.second,
        "fewest_seeds": pairing.fewest_seeds,
    }


def _estimate_cells(name: str, estimate: Estimate) -> Row:
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
