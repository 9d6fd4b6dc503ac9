"""What each figure of a report shows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from valuerl.figures import Estimate
from valuerl.reports.against import gain_over_baseline, tracked_keys
from valuerl.reports.analysis import NORMALISATION, Analysis
from valuerl.reports.drawing import Chart, Curve, Interval, Panel
from valuerl.reports.estimates import mean_band
from valuerl.reports.measures import DISTURBANCES
from valuerl.reports.results import Group, Results
from valuerl.reports.searches import trial_chart
from valuerl.reports.text import listed, one_line
from valuerl.reports.verdicts import verdict_chart
from valuerl.storage.logs import tracked_columns

MOST_PANELS = 12
_ALWAYS_WHOLE = ("decisions", "learning_curves", "clipped_curves")
_STEPS = "Environment steps"
_BAND = "Lines are means over seeds. Bands are 95% t intervals, or the span of only two seeds."
_SOLVING_LINE = "A dashed line marks the solving score, if it is within view."
_SHARE_LIMITS = (-0.04, 1.04)


def charts(analysis: Analysis) -> dict[str, Chart]:
    """Each figure by its file's name."""
    results = analysis.results
    own_figures = dict.fromkeys(x for g in results.groups for r in g.records for x in r.figures)
    every_chart = {
        "decisions": verdict_chart(analysis),
        "search": trial_chart(results.searches),
        "learning_curves": Chart(
            "Learning curves",
            f"Evaluations during training. {_BAND} Each point rests on the seeds that got that "
            f"far. {_SOLVING_LINE}",
            _STEPS,
            "Raw return",
            _over_seeds(results, lambda group: group.by_seed("evaluations", "return"), True),
        ),
        "learning_curves_deviation": Chart(
            "Mean ± standard deviation",
            "The same evaluations, over all episodes of all seeds. The band shows how episodes "
            "spread, and not how sure the mean is.",
            _STEPS,
            "Raw return",
            _panels(results, _deviation_band, solving_line=True),
        ),
        "clipped_curves": Chart(
            "Clipped return",
            f"Evaluations with rewards clipped to [−1, 1], for runs that trained on them. {_BAND}",
            _STEPS,
            "Clipped return",
            _over_seeds(results, _clipped_curves),
        ),
        "training_return": Chart(
            "Training return",
            f"The episodes played in training, exploration included. {_BAND}",
            _STEPS,
            "Raw return in training",
            _over_seeds(results, lambda group: group.by_seed("training", "return"), True),
        ),
        "solved": Chart(
            "Seeds solved",
            "The share of seeds that had reached the solving score in an evaluation. Unsolved "
            "seeds keep a line below 1.",
            _STEPS,
            "Share of seeds solved",
            [replace(p, limits=_SHARE_LIMITS) for p in _panels(results, _solved_share)],
            staircase=True,
        ),
        "final_scores": _final_scores(analysis),
        "pooled_iqm": _pooled_iqm(analysis),
        "improvement": _improvement(analysis),
        "q_bias": Chart(
            "Q bias over training",
            "Q less the discounted return that followed, in the rewards that training used. Above "
            f"0 is overestimation. {_BAND}",
            _STEPS,
            "Q bias",
            [
                replace(panel, reference=0.0)
                for panel in _over_seeds(results, lambda g: g.by_seed("evaluations", "q_bias"))
            ],
        ),
        "greedy_share": Chart(
            "Greedy share",
            f"The share of training actions that were the greedy one. {_BAND}",
            _STEPS,
            "Share of greedy actions",
            [
                replace(panel, limits=_SHARE_LIMITS)
                for panel in _over_seeds(
                    results, lambda g: g.by_seed("training", "greedy_share"), bounds=(0, 1)
                )
            ],
        ),
        **{f"robustness_{kind}": _robustness(results, kind) for kind in DISTURBANCES},
        **{f"own_{name}": _own_figure(results, name) for name in own_figures},
        "baseline": _baseline(results),
        "estimates": _estimates(results),
        **{f"tracked_{i}": _tracked(results, x) for i, x in enumerate(tracked_keys(results), 1)},
    }
    offline = {record.settings.offline for group in results.groups for record in group.records}
    if True in offline:
        label = "Updates" if len(offline) == 1 else f"{_STEPS}, or updates on a log alone"
        every_chart |= {
            n: replace(x, x_label=label) for n, x in every_chart.items() if x.x_label == _STEPS
        }
    return {
        name: chart if name in _ALWAYS_WHOLE else _first_panels(chart)
        for name, chart in every_chart.items()
    }


def _own_figure(results: Results, name: str) -> Chart:
    caption = f"The algorithm's own figure, as a mean over the updates between two points. {_BAND}"
    panels = _over_seeds(results, lambda group: group.by_seed("training", name))
    return Chart(name, caption, _STEPS, name, panels)


def _tracked(results: Results, key: str) -> Chart:
    def by_seed(group: Group) -> pd.DataFrame:
        (column,) = tracked_columns([key])
        evaluated = group.by_seed("evaluations", column)
        return group.by_seed("training", column) if evaluated.empty else evaluated

    caption = f"Its sum over an episode of evaluation, or of training if there is none. {_BAND}"
    return Chart(one_line(key), caption, _STEPS, one_line(key), _over_seeds(results, by_seed))


def _baseline(results: Results) -> Chart:
    panels = []
    for env, groups in results.by_env.items():
        rows = [Interval(g.variant, g.variant, gain_over_baseline(g)) for g in groups]
        if rows := [row for row in rows if np.isfinite(row.estimate.value)]:
            panels.append(Panel(env, intervals=rows, reference=0.0))
    caption = "The policy's return less the baseline's, on the same episodes, with 95% intervals."
    return Chart("Gain over the baseline", caption, "Difference in raw return", "Variant", panels)


def _estimates(results: Results) -> Chart:
    rows: dict[str, list[Interval]] = {}
    for run in results.runs:
        gain, entry = run.result and run.result.estimate and run.result.estimate.gain, run.entry
        if gain and gain.value is not None:
            label, bounds = f"{entry.variant}, seed {entry.seed}", gain.interval or ()
            row = Interval(label, entry.variant, Estimate(gain.value, *bounds))
            rows.setdefault(entry.env, []).append(row)
    caption = "The policy's estimated return less the logged behaviour's, with 95% intervals."
    panels = [Panel(log, intervals=own, reference=0.0) for log, own in rows.items()]
    return Chart("Estimated gain", caption, "Difference in raw return", "Run", panels)


def _first_panels(chart: Chart) -> Chart:
    """Panels take most of a report's time, so a large suite gets them all only where it counts."""
    if len(chart.panels) <= MOST_PANELS:
        return chart
    note = f"These are the first {MOST_PANELS} of {len(chart.panels)} panels; the CSVs hold all."
    return replace(chart, caption=f"{chart.caption} {note}", panels=chart.panels[:MOST_PANELS])


def _panels(
    results: Results, band_of: Callable[[Group], pd.DataFrame], solving_line: bool = False
) -> list[Panel]:
    """A panel for each environment that has something to show."""
    panels = []
    for env, groups in results.by_env.items():
        bands = [Curve(group.variant, band_of(group)) for group in groups]
        if curves := [curve for curve in bands if not curve.band.empty]:
            limits = _around(pd.concat([curve.band for curve in curves]).to_numpy())
            reference = _solving_score(groups) if solving_line else None
            panels.append(Panel(env, curves, reference=reference, limits=limits))
    return panels


def _over_seeds(
    results: Results,
    by_seed: Callable[[Group], pd.DataFrame],
    solving_line: bool = False,
    bounds: tuple[float, float] = (-np.inf, np.inf),
) -> list[Panel]:
    def band_of(group: Group) -> pd.DataFrame:
        seeds = by_seed(group)
        return seeds if seeds.empty else mean_band(seeds).clip(*bounds)

    return _panels(results, band_of, solving_line)


def _around(values: np.ndarray) -> tuple[float, float] | None:
    values = values[np.isfinite(values)]
    if not len(values):
        return None
    margin = 0.06 * np.ptp(values) or 1.0
    return float(values.min() - margin), float(values.max() + margin)


def _solving_score(groups: list[Group]) -> float | None:
    return next((group.solved_at for group in groups if group.solved_at is not None), None)


def _clipped_curves(group: Group) -> pd.DataFrame:
    if not group.clips_rewards:
        return pd.DataFrame(dtype=float)
    return group.by_seed("evaluations", "clipped_return")


def _deviation_band(group: Group) -> pd.DataFrame:
    logs = [run.logs["evaluations"] for run in group.runs if "evaluations" in run.logs]
    if not logs:
        return pd.DataFrame()
    returns = pd.concat(logs).groupby("scheduled_step")["return"]
    mean, deviation = returns.mean(), returns.std(ddof=0)
    return pd.DataFrame({"value": mean, "low": mean - deviation, "high": mean + deviation})


def _solved_share(group: Group) -> pd.DataFrame:
    if not group.solvers:
        return pd.DataFrame()
    solves = np.sort([run.solve.step for run in group.solvers if run.solve])
    steps = np.unique([0, *solves, max(run.steps for run in group.solvers)])
    share = solves.searchsorted(steps, "right") / len(group.solvers)
    return pd.DataFrame({"value": share, "low": np.nan, "high": np.nan}, index=steps)


def _final_scores(analysis: Analysis) -> Chart:
    rows: dict[str, list[Interval]] = {}
    for summary in analysis.summaries:
        group = summary.group
        if seeds := group.finals("mean_return").tolist():
            row = Interval(group.variant, group.variant, summary.final_return, seeds)
            rows.setdefault(group.env, []).append(row)
    caption = "Markers are means, and bars are 95% t intervals. Each tick below a bar is one seed."
    panels = [Panel(env, intervals=intervals) for env, intervals in rows.items()]
    return Chart("Final scores by seed", caption, "Final raw return", "Variant", panels)


def _pooled_iqm(analysis: Analysis) -> Chart:
    rows: dict[tuple[str, ...], list[Interval]] = {}
    for variant, envs, _, iqm in analysis.pooled:
        rows.setdefault(envs, []).append(Interval(variant, variant, iqm))
    panels = [Panel(listed(envs, 4), intervals=intervals) for envs, intervals in rows.items()]
    caption = f"Bars are 95% intervals. {NORMALISATION}"
    return Chart("Pooled IQM", caption, "IQM of normalised final raw return", "Variant", panels)


def _improvement(analysis: Analysis) -> Chart:
    # A pair's pooled estimate comes after its others, and so takes their place.
    widest = {(p.first, p.second): (p, estimate) for p, estimate in analysis.improvements}
    rows: dict[tuple[str, ...], list[Interval]] = {}
    for (first, second), (pairing, estimate) in widest.items():
        row = Interval(f"{first} vs {second}", first, estimate)
        rows.setdefault(tuple(pairing.samples), []).append(row)
    panels = [
        Panel(listed(envs, 4), intervals=intervals, reference=0.5, limits=_SHARE_LIMITS)
        for envs, intervals in rows.items()
    ]
    caption = (
        "The chance that a seed of X has a higher final raw return than a seed of Y, averaged over "
        "the environments that both have. Bars are 95% intervals, each on its own."
    )
    return Chart("Probability of improvement", caption, "P(X > Y)", "X vs Y", panels)


def _robustness(results: Results, kind: str) -> Chart:
    words = DISTURBANCES[kind]
    panels = _over_seeds(results, lambda group: group.swept(kind), solving_line=True)
    # One solving score marks versions of one task, such as a discrete and a continuous lander.
    if len(panels) > 1 and {p.reference for p in panels} == {panels[0].reference} - {None}:
        limits = np.array([panel.limits for panel in panels if panel.limits])
        panels = [replace(panel, limits=(limits.min(), limits.max())) for panel in panels]
        curves = [curve for panel in panels for curve in panel.curves]
        if len({curve.variant for curve in curves}) == len(curves):
            guests = (f"{listed(c.variant for c in p.curves)} on {p.title}" for p in panels[1:])
            title = f"{panels[0].title} ({'; '.join(guests)})"
            panels = [replace(panels[0], title=title, curves=curves)]
    caption = f"Each seed's kept policy, with no further training. {_BAND} {_SOLVING_LINE}"
    return Chart(f"Robustness to {words}", caption, words.capitalize(), "Raw return", panels)
