"""A study's decisions as its report shows them: in words, as a table and as a figure."""

from collections.abc import Iterator

from valuerl.figures import MISSING, counted, number, with_interval
from valuerl.reports.analysis import Analysis
from valuerl.reports.decisions import UNDECIDED, Decision, hasty_alikes, too_few_seeds
from valuerl.reports.drawing import Chart, Interval, Panel
from valuerl.reports.tables import Table

INTERVALS = "The intervals hold together, over all questions and looks, with 95% confidence."
_PHRASES = {
    "better": "{variant} is better than {against} in {measure}",
    "worse": "{variant} is worse than {against} in {measure}",
    "alike": "{variant} and {against} are alike in {measure}{within}",
    UNDECIDED: "{variant} against {against} is undecided in {measure}",
}


def verdict_findings(analysis: Analysis) -> Iterator[str]:
    if (design := analysis.results.design) is None:
        return
    if design.revised:
        yield (
            "The questions, the seeds or the search were changed after some of these seeds had "
            "been trained. If that was prompted by their scores, false verdicts can pass 5%."
        )
    noun = "fresh seed" if analysis.results.searches else "seed"
    for decision in sorted(analysis.decisions, key=lambda d: d.verdict == UNDECIDED):
        yield _sentence(decision, noun)
    yield from hasty_alikes(design, analysis.decisions)
    yield from too_few_seeds(design)


def verdict_table(analysis: Analysis) -> Table:
    rows = [
        [
            *(d.question.env, d.measure.name, d.question.variant, _against(d), d.verdict),
            with_interval(d.difference),
            f"±{number(d.question.margin)}" if d.question.margin else MISSING,
            str(d.seeds),
        ]
        for d in analysis.decisions
    ]
    caption = f"The variant's mean less the other's, over that many seeds of each. {INTERVALS}"
    header = ["Environment", "Measure", "Variant", "Against", "Verdict"]
    return Table("Verdicts", caption, [*header, "Difference", "Margin", "Seeds"], rows, labels=5)


def verdict_chart(analysis: Analysis) -> Chart:
    by_panel: dict[str, list[Decision]] = {}
    for d in analysis.decisions:
        if d.seeds:
            side = "higher" if d.measure.higher_wins else "lower"
            title = f"{d.question.env}: {d.measure.name} ({side} is better)"
            by_panel.setdefault(title, []).append(d)
    panels = [
        Panel(title, intervals=[*map(_row, own)], reference=0.0, margin=own[0].question.margin)
        for title, own in by_panel.items()
    ]
    shade = " To be alike, one must lie within the shade." * any(p.margin for p in panels)
    return Chart("Verdicts", INTERVALS + shade, "Mean of X less mean of Y", "X vs Y", panels)


def _row(d: Decision) -> Interval:
    label = f"{d.question.variant} vs {_against(d)}: {d.verdict}, {counted(d.seeds, 'seed')}"
    return Interval(label, d.question.variant, d.difference)


def _against(decision: Decision) -> str:
    q = decision.question
    return q.against if q.against_env == q.env else f"{q.against} on {q.against_env}"


def _sentence(d: Decision, noun: str) -> str:
    q = d.question
    within = f", within ±{number(q.margin)}" if q.margin else ""
    names = {"variant": q.variant, "against": _against(d), "measure": d.measure.name}
    text = f"On {q.env}, {_PHRASES[d.verdict].format(within=within, **names)}"
    if d.seeds:
        seeds = counted(d.seeds, noun)
        text += f": a difference of {with_interval(d.difference)} after {seeds}{d.measure.proviso}"
    if d.waits_for:
        text += f". Its next look needs the scores of all the first {d.waits_for} seeds of both"
    return f"{text}."
