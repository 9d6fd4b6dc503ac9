"""A policy against its baseline and its log, and the figures that it tracks."""

from collections.abc import Iterator, Sequence

import numpy as np

from valuerl import figures
from valuerl.figures import MISSING, Estimate, counted, number, with_interval
from valuerl.reports.results import Group, Ranged, Results, Scored
from valuerl.reports.tables import Table

_INTERVALS = "95% intervals are over seeds, or over the episodes where there is one seed"


def over_seeds(samples: Sequence[Sequence[float]]) -> Estimate:
    """From each seed's episodes."""
    return figures.mean(np.array(samples[0] if len(samples) == 1 else [*map(np.mean, samples)]))


def gain_over_baseline(group: Group) -> Estimate:
    pairs = _with_baselines(group)
    return over_seeds([[*np.subtract(ours.returns, theirs.returns)] for ours, theirs in pairs])


def tracked_keys(results: Results) -> list[str]:
    records = (record for group in results.groups for record in group.records)
    return list(dict.fromkeys(key for record in records for key in record.spaces.tracked))


def against_tables(results: Results) -> dict[str, Table]:
    return {
        "baseline": _baselines(results),
        "estimates": _estimates(results),
        "tracked": _tracked(results),
    }


def against_findings(results: Results) -> Iterator[str]:
    for group in results.groups:
        place = f"On {group.env}, {group.variant}"
        if pairs := _with_baselines(group):
            gain = gain_over_baseline(group)
            said = (
                "beats" if gain.low > 0 else "loses to" if gain.high < 0 else "can't be told from"
            )
            yield (
                f"{place} {said} the baseline {pairs[0][1].name}: on the same episodes, its return "
                f"differs by {with_interval(gain)}."
            )
        found = [run.result.estimate for run in group.runs if run.result and run.result.estimate]
        values = [x.value for x in found if x.value is not None]
        if found and not values:
            yield f"{place} has no estimate of its value: {found[0].reason}."
        elif found:
            value = _shown(found[0]) if len(found) == 1 else number(float(np.mean(values)))
            seeds = f", as a mean over {counted(len(values), 'seed')}" if len(found) > 1 else ""
            yield (
                f"{place} has an estimated return of {value}{seeds}, where the logged behaviour "
                f"has {_shown(found[0].logged)}."
            )


def _with_baselines(group: Group) -> list[tuple[Scored, Scored]]:
    results = (run.result for run in group.runs if run.result)
    return [(x.final, x.baseline) for x in results if x.final and x.baseline]


def _baselines(results: Results) -> Table:
    rows = [
        [
            *(group.env, group.variant, str(pairs[0][1].name)),
            *(
                with_interval(over_seeds([x.returns for x in side]))
                for side in zip(*pairs, strict=True)
            ),
            with_interval(gain_over_baseline(group)),
        ]
        for group in results.groups
        if (pairs := _with_baselines(group))
    ]
    caption = f"Mean raw returns on the same final episodes. {_INTERVALS}."
    header = ["Environment", "Variant", "Baseline", "Policy", "The baseline's", "Paired difference"]
    return Table("Against the baseline", caption, header, rows, labels=3)


def _estimates(results: Results) -> Table:
    rows = [
        [
            *(run.entry.env, run.entry.variant, str(run.entry.seed), found.reason),
            *map(_shown, (found, found.logged, found.gain, found.baseline)),
        ]
        for run in results.runs
        if run.result and (found := run.result.estimate)
    ]
    caption = (
        "Returns over an episode of the log [95% interval], from held-out episodes. Seeds share "
        "one log, so more of them don't narrow an interval."
    )
    header = ["Log", "Variant", "Seed", "Why there is none", "Policy", "Logged behaviour"]
    return Table("Estimates from the log", caption, [*header, "Gain", "Baseline"], rows, labels=4)


def _tracked(results: Results) -> Table:
    keys, rows = tracked_keys(results), []
    for group in results.groups:
        sides = {group.variant: [run.final for run in group.runs if run.final]}
        if pairs := _with_baselines(group):
            sides[f"{group.variant}'s baseline"] = [theirs for _, theirs in pairs]
        for name, finals in sides.items():
            sums = [[x.tracked[key] for x in finals if key in x.tracked] for key in keys]
            if any(sums):
                rows.append([group.env, name, *(with_interval(over_seeds(x)) for x in sums)])
    caption = f"Keys of info, each summed over a final episode. {_INTERVALS}."
    return Table("Tracked figures", caption, ["Environment", "Variant", *keys], rows)


def _shown(x: Ranged | None) -> str:
    if x is None or x.value is None:
        return MISSING
    return with_interval(Estimate(x.value, *x.interval or ()))
