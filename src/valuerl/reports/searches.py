"""A study's searches as its report shows them: in words, as tables and as a figure."""

from collections import Counter
from collections.abc import Iterator, Sequence

from valuerl.figures import MISSING, counted, number
from valuerl.reports.drawing import Chart, Dot, Panel, Scatter
from valuerl.reports.manifest import Search
from valuerl.reports.measures import MEASURES
from valuerl.reports.tables import Table
from valuerl.reports.text import as_text, listed

_SCORES = "A pruned trial's score is its best evaluation so far."


def search_findings(searches: Sequence[Search]) -> Iterator[str]:
    for search in searches:
        if search.best:
            yield f"The best settings for {search.variant} are {_settings(search.best)}."
        if search.importance:
            shares = (f"{name} ({share:.0%})" for name, share in [*search.importance.items()][:3])
            yield f"For {search.variant}, what mattered most was {listed(shares)}."
        yield _effort(search)


def setting_table(searches: Sequence[Search]) -> Table:
    rows = [
        [
            *(search.variant, name, as_text(search.best.get(name, MISSING))),
            f"{search.importance[name]:.0%}" if search.importance else MISSING,
        ]
        for search in searches
        if search.best
        for name in search.importance or search.scales
    ]
    caption = (
        "Importance is PED-ANOVA's: how much the best quarter of the trials differs from all of "
        "them in that setting. It holds for these ranges alone, and is rough with few trials."
    )
    return Table("Searched settings", caption, ["Variant", "Setting", "Best", "Importance"], rows)


def trial_table(searches: Sequence[Search]) -> Table:
    rows = [
        [
            *(env, search.variant, f"{index}{' (winner)' * (index == search.winner)}"),
            f"failed: {run.error}" if run.error else run.state,
            *(_settings(trial.settings), number(run.steps), number(run.score)),
        ]
        for search in searches
        for index, trial in enumerate(search.trials)
        for env, run in trial.runs.items()
    ]
    caption = f"One seed each, so the winner's score here holds its luck. {_SCORES}"
    header = ["Environment", "Variant", "Trial", "State", "Settings", "Steps", "Score"]
    return Table("Trials", caption, header, rows, labels=5)


def trial_chart(searches: Sequence[Search]) -> Chart:
    panels = [
        Panel(_title(search, name, env, len(searches)), scatter=scatter)
        for search in searches
        for name in search.importance or search.scales
        for env in (search.trials[0].runs if search.trials else ())
        if (scatter := _scatter(search, name, env)).dots
    ]
    measure = MEASURES[searches[0].measure].name if searches else ""
    caption = (
        f"Each trial's {measure} by each setting, with that setting's importance. The star is the "
        f"winner, and hollow dots were pruned. {_SCORES}"
    )
    return Chart("Which settings mattered", caption, "Value", "Score", panels)


def _title(search: Search, name: str, env: str, searches: int) -> str:
    share = f": {search.importance[name]:.0%}" if search.importance else ""
    places = [search.variant] * (searches > 1) + [env] * (len(search.trials[0].runs) > 1)
    return f"{name}{share}{f' ({x})' if (x := ', '.join(places)) else ''}"


def _scatter(search: Search, name: str, env: str) -> Scatter:
    """A pruned trial's return has no place on the axis of another kind of measure."""
    dots, labels = [], {}
    for index, trial in enumerate(search.trials):
        run, x = trial.runs[env], trial.point[name]
        pruned = run.state == "pruned"
        fits = not pruned or MEASURES[search.measure].higher_wins
        if run.score is not None and name in trial.settings and fits:
            dots.append(Dot(x, run.score, pruned, index == search.winner))
            if search.scales[name] == "choices":
                labels[x] = as_text(trial.settings[name])
    return Scatter(search.variant, name, dots, search.scales[name] == "log", labels)


def _settings(settings: dict[str, object]) -> str:
    return ", ".join(f"{name} = {as_text(value)}" for name, value in settings.items())


def _effort(search: Search) -> str:
    states, ended = Counter(run.state for run in search.runs), len(search.ended_trials)
    text = f"The search for {search.variant} ran {counted(ended, 'trial')}"
    if ended < search.planned:
        text += f" of {search.planned:,} so far"
    elif search.winner is None:
        text += " and has no winner"
    if states["pruned"]:
        scored = [run for run in search.runs if run.state in ("finished", "pruned")]
        saved = 1 - sum(run.steps for run in scored) / sum(run.budget for run in scored)
        text += f". Pruning stopped {counted(states['pruned'], 'run')}"
        text += f" and saved {saved:.0%} of the steps"
    if states["failed"]:
        text += f". {counted(states['failed'], 'run')} failed"
    return f"{text}."
