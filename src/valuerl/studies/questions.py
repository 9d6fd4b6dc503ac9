"""From `[decide]` to the questions that a study must settle, each checked before any run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from valuerl.errors import UsageError, unknown
from valuerl.reports.manifest import Design, Question
from valuerl.reports.measures import Measure, find_measure
from valuerl.reports.results import Group, SeedRun
from valuerl.reports.significance import LEVEL
from valuerl.studies.file import Study
from valuerl.studies.jobs import Job
from valuerl.studies.looks import levels, looks
from valuerl.studies.tables import Decide

Side = tuple[str, str]  # An environment and a variant.
Candidates = Mapping[Side, Sequence[Job]]  # Several for a winner that is yet to be found.
Pair = tuple[str, str]  # A variant, and the one that it is set against.


def design_of(study: Study, jobs: Candidates, tuned: Mapping[str, str]) -> Design | None:
    """`tuned` names the winner of each search, which is set against the variant it came from."""
    if study.decide:
        asked, counts = study.decide, looks(len(study.seeds), study.decide.max_seeds)
    elif study.search:
        asked, counts = Decide(measure=[study.search.measure]), [len(study.seeds)]
    else:
        return None
    if asked.pairs:
        sides = [both for pair in asked.pairs for both in _named_pair(pair, jobs)]
    else:
        contenders = [
            (env, tuned.get(name, name)) for env, name in jobs if name not in tuned.values()
        ]
        sides = [((env, tuned[name]), (env, name)) for env, name in jobs if name in tuned]
        sides += _against_the_first(contenders)
    if not sides:
        raise UsageError(
            "[decide] needs two variants on one environment. To compare variants on different "
            'ones, name them: pairs = [["sac", "dqn"]].'
        )
    measures = [*dict.fromkeys(map(find_measure, asked.measure))]
    _check_margin_keys(asked.margin, [*(m.key for m in measures), *(env for env, _ in jobs)])
    questions = []
    for first, second in dict.fromkeys(sides):
        for measure in measures:
            check_applies(measure, {side: jobs[side] for side in (first, second)})
            names = {"env": first[0], "variant": first[1], "measure": measure.key}
            names |= {"against_env": second[0], "against": second[1]}
            margin = _margin(asked.margin, measure.key, first[0])
            questions.append(Question(margin=margin, **names))
    return Design(
        questions=questions,
        seeds=study.first_seeds(counts[-1]),
        looks=counts,
        levels=levels(counts, LEVEL / len(questions)),
    )


def check_applies(measure: Measure, jobs: Candidates) -> None:
    groups = [
        Group(*side, [SeedRun(job.entry(side[1]), "not started", record=job.record) for job in own])
        for side, own in jobs.items()
    ]
    if not measure.applies(groups[0], groups[-1]):
        names = " and ".join(repr(group.variant) for group in groups)
        raise UsageError(
            f"{measure.key} can't be measured for {names} on {groups[0].env}: it needs "
            f"{measure.needs}."
        )


def _against_the_first(sides: list[Side]) -> list[tuple[Side, Side]]:
    first = dict(reversed(sides))
    return [((env, name), (env, first[env])) for env, name in sides if name != first[env]]


def _named_pair(pair: Pair, jobs: Candidates) -> Iterator[tuple[Side, Side]]:
    """On each environment that both have, or else across the one that each has."""
    ours, theirs = envs = [[env for env, variant in jobs if variant == name] for name in pair]
    for name, own in zip(pair, envs, strict=True):
        if not own:
            raise unknown("variant in pairs:", name, (variant for _, variant in jobs))
    if pair[0] == pair[1]:
        raise UsageError(f"pairs sets {pair[0]!r} against itself.")
    if shared := [env for env in ours if env in theirs]:
        yield from (((env, pair[0]), (env, pair[1])) for env in shared)
    elif len(ours) == len(theirs) == 1:
        yield (ours[0], pair[0]), (theirs[0], pair[1])
    else:
        raise UsageError(f"{pair[0]!r} and {pair[1]!r} share no environment, and one has several.")


def _check_margin_keys(margin: Any, known: list[str]) -> None:
    for key, inner in margin.items() if isinstance(margin, dict) else ():
        if key not in known:
            raise unknown("measure or environment in margin:", key, known)
        _check_margin_keys(inner, known)


def _margin(margin: Any, measure: str, env: str) -> float:
    while isinstance(margin, dict):
        if (margin := margin.get(measure, margin.get(env))) is None:
            raise UsageError(f"margin has no number for {measure} on {env}.")
    return margin
