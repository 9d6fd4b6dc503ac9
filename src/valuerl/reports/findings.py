"""What the data support, in plain words."""

from collections import Counter
from collections.abc import Iterator
from itertools import count

from valuerl.envs.layers import WRAPPED_REWARDS
from valuerl.figures import MISSING, counted, number, with_interval
from valuerl.reports.against import against_findings
from valuerl.reports.analysis import Analysis, Summary
from valuerl.reports.comparisons import MOST_VARIANTS_IN_PAIRS, Comparison
from valuerl.reports.results import Results
from valuerl.reports.searches import search_findings
from valuerl.reports.significance import FEWEST_POOLED_SEEDS, FEWEST_SEEDS, LEVEL, least_p
from valuerl.reports.text import listed, one_line
from valuerl.reports.verdicts import verdict_findings
from valuerl.settings.recipes import BASELINE


def findings(analysis: Analysis) -> list[str]:
    results, comparisons = analysis.results, analysis.comparisons
    statements = [
        *_missing_runs(results),
        *against_findings(results),
        *verdict_findings(analysis),
        *search_findings(results.searches),
        *_claims(comparisons),
        *_non_claims(comparisons),
    ]
    if len(results.variants) == 1 or results.searches:
        named = len(results.variants) > 1
        statements += filter(None, (_description(x, named) for x in analysis.summaries))
    if not comparisons and not results.design:
        statements.append("No two variants can be compared, so no difference is claimed.")
    return [one_line(statement) for statement in (*statements, *_cautions(results))]


def _missing_runs(results: Results) -> Iterator[str]:
    runs = results.runs
    if troubled := Counter(run.status for run in runs if run.status != "finished"):
        counts = listed(f"{n} {status}" for status, n in troubled.items())
        yield (
            f"Of {counted(len(runs), 'run')}, {counts}. Final scores and comparisons rest on the "
            "runs that finished training, which may not be typical of the rest."
        )


def _claims(comparisons: list[Comparison]) -> Iterator[str]:
    """One sentence for all the variants that a winner beats on one measure."""
    wins: dict[tuple[tuple[str, ...], str, str], list[Comparison]] = {}
    for c in comparisons:
        if c.winner is not None:
            wins.setdefault((tuple(c.pairing.samples), c.measure.claim, c.winner), []).append(c)
    for (envs, claim, winner), won in wins.items():
        place = f"On {envs[0]}" if len(envs) == 1 else f"Over {listed(envs, 4)} together"
        losers = listed(_loser(comparison) for comparison in won)
        p = max(comparison.adjusted_p for comparison in won)
        bound = "< 0.001" if p < 0.001 else f"{'=' if len(won) == 1 else '≤'} {p:.3f}"
        proviso = won[0].measure.proviso
        yield f"{place}, {winner} {claim} than {losers}{proviso}; adjusted p {bound}."


def _loser(comparison: Comparison) -> str:
    pairing = comparison.pairing
    loser, means = pairing.second, [number(mean) for mean in pairing.means]
    if comparison.winner == pairing.second:
        loser, means = pairing.first, means[::-1]
    return loser if MISSING in means else f"{loser} ({means[0]} against {means[1]})"


def _non_claims(comparisons: list[Comparison]) -> Iterator[str]:
    verdicts = Counter(comparison.verdict for comparison in comparisons)
    if unsupported := verdicts["not supported"]:
        tested = counted(unsupported + verdicts["supported"], "comparison")
        yield (
            f"The data support no difference in {unsupported:,} of the {tested} tested. That "
            "doesn't show those variants to be equal: more seeds might tell them apart."
        )
        tests = [c for c in comparisons if c.outcome]
        needed = next(n for n in count(1) if least_p(2 * n) * len(tests) <= LEVEL)
        if max(c.pairing.fewest_seeds for c in tests) < needed:
            yield (
                f"Among so many comparisons, a claim on one environment needs {needed} seeds. "
                "[decide] asks fewer questions, and adds seeds until they are settled."
            )
    if untested := verdicts["too few seeds"]:
        envs = dict.fromkeys(c.pairing.scope for c in comparisons if c.outcome is None)
        yield (
            f"There are too few seeds for {counted(untested, 'comparison')} on {listed(envs, 4)}, "
            f"so no difference is claimed there. A claim needs {FEWEST_SEEDS} finished seeds of "
            f"each variant, or {FEWEST_POOLED_SEEDS} in each of several environments pooled."
        )


def _description(summary: Summary, named: bool) -> str:
    group, parts = summary.group, []
    if seeds := len(group.finals("mean_return")):
        score = with_interval(summary.final_return)
        meaning = " (their mean, and its 95% interval)" if seeds > 1 else ""
        kind = "wrapped" if group.reward_wrappers else "raw"
        parts.append(f"the final {kind} return is {score}, from {counted(seeds, 'seed')}{meaning}")
    if summary.solved is not None:
        tried = counted(len(group.solvers), "seed")
        parts.append(f"{summary.solved} of {tried} reached {number(group.solved_at)}")
        if (steps := number(summary.median_steps_to_solve)) != MISSING:
            parts[-1] += f", after {'a median of ' if len(group.solvers) > 1 else ''}{steps} steps"
    place = f"{group.env} with {group.variant}" if named else group.env
    return f"On {place}, {'; '.join(parts)}." if parts else ""


def _cautions(results: Results) -> Iterator[str]:
    if copied := {r.entry.folder: r.entry.copied_from for r in results.runs if r.entry.copied_from}:
        yield (
            f"This study reuses {counted(len(copied), 'run')} from "
            f"{listed(dict.fromkeys(copied.values()))}, with the same settings and code."
        )
    for env, groups in results.by_env.items():
        users: dict[str, dict[str, None]] = {}
        for group in groups:
            for run in group.runs:
                users.setdefault(run.entry.folder, {})[group.variant] = None
        for names in dict.fromkeys(tuple(names) for names in users.values() if len(names) > 1):
            yield f"On {env}, {listed(names)} share the same runs, and are not compared."
        for wrappers in filter(None, dict.fromkeys(g.reward_wrappers for g in groups)):
            variants = listed((g.variant for g in groups if g.reward_wrappers == wrappers), 4)
            yield (
                f"On {env}, the returns of {variants} are sums of {WRAPPED_REWARDS} {wrappers}, "
                "also where this report calls them raw."
            )
        if len({run.final.protocol for g in groups for run in g.runs if run.final}) > 1:
            yield f"On {env}, the final scores come from different protocols."
        trained = [
            r.settings for g in groups for r in g.records if r.settings.builds_on != BASELINE
        ]
        if len({s.offline for s in trained}) > 1:
            yield f"On {env}, some runs learn from a log alone, and their steps are updates."
        if len({s.steps for s in trained}) > 1:
            yield f"On {env}, the runs have different budgets of steps."
    if not results.design and max(map(len, results.by_env.values())) > MOST_VARIANTS_IN_PAIRS:
        yield (
            f"Where an environment has more than {MOST_VARIANTS_IN_PAIRS} variants, each is "
            "compared only with the first."
        )
