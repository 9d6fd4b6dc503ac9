"""The report's tables, for the page and as Markdown and LaTeX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from valuerl import figures
from valuerl.figures import MISSING, number, with_interval
from valuerl.reports.analysis import NORMALISATION, Analysis, Summary
from valuerl.reports.measures import DISTURBANCES
from valuerl.reports.text import for_latex, for_markdown, listed, p_value

_ROWS_ON_A_PAGE = 35
_T_INTERVAL = "mean over seeds [95% t interval]"


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]  # Empty if this report has no use for the table.
    labels: int = 2  # How many of the first columns hold words. The rest hold numbers.

    def markdown(self) -> str:
        header, *rows = ([*map(for_markdown, row)] for row in (self.header, *self.rows))
        rule = [":--"] * self.labels + ["--:"] * (len(header) - self.labels)
        lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
        return "\n".join([f"**{self.title}.** {for_markdown(self.caption)}", "", *lines, ""])

    def latex(self) -> str:
        header, *rows = (" & ".join(map(for_latex, r)) + r" \\" for r in (self.header, *self.rows))
        columns = "l" * self.labels + "r" * (len(self.header) - self.labels)
        caption = rf"\caption{{{self.title}. {for_latex(self.caption)}}}"
        if len(rows) <= _ROWS_ON_A_PAGE:
            lines = [
                r"% Needs \usepackage{booktabs}.",
                *(r"\begin{table}", r"\centering", caption, rf"\begin{{tabular}}{{{columns}}}"),
                *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
                *(r"\end{tabular}", r"\end{table}"),
            ]
        else:
            lines = [
                r"% Needs \usepackage{booktabs,longtable}.",
                *(rf"\begin{{longtable}}{{{columns}}}", rf"{caption} \\"),
                *(r"\toprule", header, r"\midrule", r"\endhead", *rows, r"\bottomrule"),
                r"\end{longtable}",
            ]
        return "\n".join([*lines, ""])


def tables(analysis: Analysis) -> dict[str, Table]:
    """Each table by its file's name."""
    return {
        "final_scores": _final_scores(analysis),
        "clipped_return": _variants_by_env(
            analysis,
            "Final clipped return",
            f"Rewards clipped to [−1, 1], for runs that trained on them: {_T_INTERVAL}.",
            lambda s: s.final_clipped_return if s.group.clips_rewards else figures.Estimate(),
        ),
        "q_error": _variants_by_env(
            analysis,
            "Q error",
            "The final policy's Q less the discounted return that followed, in the rewards that "
            f"training used: {_T_INTERVAL}. Above 0 is overestimation.",
            lambda summary: summary.q_bias,
        ),
        "solving": _solving(analysis),
        "timing": _timing(analysis),
        "pooled_iqm": _pooled_iqm(analysis),
        "improvement": _improvement(analysis),
        "comparisons": _comparisons(analysis),
        **{f"robustness_{kind}": _robustness(analysis, kind) for kind in DISTURBANCES},
    }


def _final_scores(analysis: Analysis) -> Table:
    rows = [
        [
            *_names(s),
            f"{seeds} of {len(s.group.runs)}",
            with_interval(s.final_return),
            number(s.final_deviation),
            with_interval(s.final_iqm),
        ]
        for s in analysis.summaries
        if (seeds := len(s.group.finals("mean_return")))
    ]
    caption = (
        f"Each seed's kept policy on fresh episodes: {_T_INTERVAL}, standard deviation over all "
        "episodes, and interquartile mean [95% interval]."
    )
    header = ["Environment", "Variant", "Seeds", "Mean raw return", "Standard deviation", "IQM"]
    return Table("Final raw return", caption, header, rows)


def _variants_by_env(
    analysis: Analysis, title: str, caption: str, pick: Callable[[Summary], figures.Estimate]
) -> Table:
    cells = {_names(s): pick(s) for s in analysis.summaries if np.isfinite(pick(s).value)}
    envs, variants = dict.fromkeys(env for env, _ in cells), {variant for _, variant in cells}
    rows = [
        [variant, *(with_interval(cells.get((env, variant), figures.Estimate())) for env in envs)]
        for variant in analysis.results.variants
        if variant in variants
    ]
    return Table(title, caption, ["Variant", *envs], rows, labels=1)


def _solving(analysis: Analysis) -> Table:
    rows = []
    for s in analysis.summaries:
        if s.solved is not None:
            steps = [run.solve.step if run.solve else np.inf for run in s.group.solvers]
            waits = s.median_steps_to_solve, min(steps), max(steps)
            rows.append(
                [
                    *_names(s),
                    number(s.group.solved_at),
                    f"{s.solved} of {len(steps)}",
                    *(number(wait) if np.isfinite(wait) else "not reached" for wait in waits),
                ]
            )
    caption = (
        "The first evaluation whose mean raw return reached the solving score. Seeds that failed "
        "or have not solved count as the slowest, so the median exists only if most seeds solved."
    )
    header = ["Environment", "Variant", "Score", "Solved", "Median steps", "Fastest", "Slowest"]
    return Table("Steps to solve", caption, header, rows)


def _timing(analysis: Analysis) -> Table:
    rows = []
    for s in analysis.summaries:
        seconds = [run.result.wall_seconds for run in s.group.runs if run.result]
        if seconds or s.solved:
            mostly_unsolved = s.solved is not None and np.isnan(s.median_steps_to_solve)
            to_solve = "not reached" if mostly_unsolved else number(s.median_seconds_to_solve)
            rows.append([*_names(s), to_solve, number(np.median(seconds) if seconds else None)])
    caption = (
        "Medians over seeds, with compilation and evaluation included. They depend on the machine "
        "and on what else it ran."
    )
    header = ["Environment", "Variant", "Seconds to solve", "Seconds for the run"]
    return Table("Wall-clock time", caption, header, rows)


def _pooled_iqm(analysis: Analysis) -> Table:
    rows = [
        [p.variant, listed(p.envs, 4), str(p.runs), with_interval(p.iqm)] for p in analysis.pooled
    ]
    caption = (
        f"Interquartile mean [95% interval]. {NORMALISATION} Only rows with "
        "the same environments are comparable."
    )
    header = ["Variant", "Environments", "Runs", "Normalised IQM"]
    return Table("Environments pooled", caption, header, rows)


def _improvement(analysis: Analysis) -> Table:
    rows = [
        [pairing.scope, pairing.first, pairing.second, with_interval(estimate)]
        for pairing, estimate in analysis.improvements
    ]
    caption = (
        "The chance that a seed of the variant has a higher final raw return than a seed of the "
        "other [95% interval]."
    )
    header = ["Environment", "Variant", "Versus", "Probability"]
    return Table("Probability of improvement", caption, header, rows, labels=3)


def _comparisons(analysis: Analysis) -> Table:
    rows = [
        [
            *(c.pairing.scope, c.measure.name, c.pairing.first, c.pairing.second),
            c.verdict if c.winner is None else f"favours {c.winner}",
            *map(number, c.pairing.means),
            with_interval(c.probability),
            p_value(c.outcome.p) if c.outcome else MISSING,
            p_value(c.adjusted_p),
        ]
        for c in analysis.comparisons
    ]
    caption = (
        "Two-sided tests over seeds, with Holm's correction over all the rows that have a p. "
        "The chance is that of a seed of the variant doing better, with an uncorrected interval."
    )
    header = ["Environment", "Measure", "Variant", "Versus", "Verdict", "Mean", "Versus mean"]
    return Table("Comparisons", caption, [*header, "Chance", "p", "Adjusted p"], rows, labels=5)


def _robustness(analysis: Analysis, kind: str) -> Table:
    means = {_names(s): s.group.swept(kind).mean(axis=1) for s in analysis.summaries}
    levels = sorted({level for curve in means.values() for level in curve.index})
    rows = [
        [*names, *map(number, curve.reindex(levels))]
        for names, curve in means.items()
        if len(curve)
    ]
    header = ["Environment", "Variant", *(f"{level:g}" for level in levels)]
    caption = "Mean raw return over seeds at each level."
    return Table(f"Robustness to {DISTURBANCES[kind]}", caption, header, rows)


def _names(summary: Summary) -> tuple[str, str]:
    return summary.group.env, summary.group.variant
