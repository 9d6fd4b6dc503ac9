"""Writes the tables of README.md from the scores beside it. A test fails while the two differ."""

import re
from pathlib import Path

import pandas as pd
from scipy import stats

from valuerl.figures import Estimate, mean, number, with_interval

HERE = Path(__file__).parent
ALIKE_RETURN = 50  # A quarter of the solving score.
ALIKE_SHARE = 0.05
WORDS = {
    "return_over_training": "Return over training",
    "steps_to_solve": "Steps to 200, in thousands",
    "greedy_share": "Greedy share",
    "state_noise": "Return lost to state noise",
    "action_disturb": "Return lost to random actions",
}


def scores(study):
    """A row for each seed."""
    seeds = pd.read_csv(HERE / study / "scores.csv", index_col=["env", "variant", "seed"])
    seeds["steps_to_solve"] = seeds.steps_to_solve.fillna(seeds.steps) / 1000
    seeds["q_error"] = seeds.q_bias.abs()
    if (sweep := HERE / study / "robustness.csv").exists():
        for kind, rows in pd.read_csv(sweep).groupby("kind"):
            levels = rows.pivot(index=seeds.index.names, columns="level", values="mean_return")
            seeds[kind] = levels[0] - levels.drop(columns=0).mean(axis=1)
    return seeds.reset_index()


def of(seeds, variant, column):
    values = seeds.loc[seeds.variant == variant, column]
    if values.isna().any():
        raise ValueError(f"A seed of {variant} has no {column}.")
    return values.to_numpy()


def difference(first, second):
    """With Welch's 95% interval."""
    interval = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    return Estimate(first.mean() - second.mean(), *interval)


def verdict(estimate, claim):
    """`claim` is "above" or "below" 0, or else a margin that the estimate stays within."""
    _, low, high = estimate
    if claim in ("above", "below"):
        holds, fails = (low > 0, high < 0) if claim == "above" else (high < 0, low > 0)
    else:
        holds, fails = -claim <= low and high <= claim, low > claim or high < -claim
    return "**reproduced**" if holds else "**not reproduced**" if fails else "inconclusive"


def table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def paper_a(study, *claims):
    seeds, rows = scores(study), []
    for text, column, first, claim, second in claims:
        a, b = of(seeds, first, column), of(seeds, second, column)
        gap, means = difference(a, b), f"{number(a.mean())} and {number(b.mean())}"
        rows.append([text, WORDS[column], means, with_interval(gap), verdict(gap, claim)])
    return table(["The paper's claim", "Measure", "Our means", "Difference", "Verdict"], rows)


def a1():
    greedy, area = "softq-epsilon-greedy", "return_over_training"
    return paper_a(
        "soft-q-a1",
        ("Soft Q learns faster than discrete SAC", area, "softq", "above", "discrete-sac"),
        ("ε-greedy Soft Q learns faster than discrete SAC", area, greedy, "above", "discrete-sac"),
        ("ε-greedy Soft Q learns faster than Soft Q", area, greedy, "above", "softq"),
    )


def a2():
    def against(text, column, claim, finals):
        for final in finals:
            cooled = f"boltzmann temperature_final={final}"
            yield text.format(final), column, "epsilon-greedy", claim, cooled

    low = 0.05, 0.025
    return paper_a(
        "soft-q-a2",
        *against("ε-greedy solves sooner than {}", "steps_to_solve", "below", (0.2, 0.1, *low)),
        *against("ε-greedy is about as greedy as {}", "greedy_share", ALIKE_SHARE, low),
        *against("ε-greedy scores above {}", "return_over_training", "above", low),
    )


def a3():
    claim = "DQN solves sooner than Soft Q", "steps_to_solve", "dqn", "below", "softq"
    return paper_a("soft-q-a3", claim)


def a4():
    return paper_a(
        "soft-q-a4",
        ("Soft Q and DQN degrade alike", "state_noise", "softq", ALIKE_RETURN, "dqn"),
        ("Soft Q and DQN degrade alike", "action_disturb", "softq", ALIKE_RETURN, "dqn"),
        ("SAC and DQN degrade alike", "state_noise", "sac", ALIKE_RETURN, "dqn"),
        ("SAC and Soft Q degrade alike", "state_noise", "sac", ALIKE_RETURN, "softq"),
    )


def paper_b(study, score):
    """Our figures and then the claims, with a column for each environment."""
    by_env = dict(list(scores(study).groupby("env")))
    variants = list(dict.fromkeys(next(iter(by_env.values())).variant))
    final, area = f"final_{score}", f"{score}_over_training"
    both, mean_td, kl = "mutual-ddqn", "mean-td-only", "kl-only"
    claims = [
        ("Mutual ends above DDQN", final, both, "above", "ddqn"),
        ("Mutual's curve lies above DDQN's", area, both, "above", "ddqn"),
        ("Mean TD only ends above DDQN", final, mean_td, "above", "ddqn"),
        ("KL only ends above DDQN", final, kl, "above", "ddqn"),
        ("Mutual ends above Mean TD only", final, both, "above", mean_td),
        ("Mutual ends above KL only", final, both, "above", kl),
        ("Mutual errs less than DDQN", "q_error", both, "below", "ddqn"),
        ("Mutual errs less than Mean TD only", "q_error", both, "below", mean_td),
        ("Mutual errs less than KL only", "q_error", both, "below", kl),
        ("Mean TD only errs less than DDQN", "q_error", mean_td, "below", "ddqn"),
        ("KL only errs less than DDQN", "q_error", kl, "below", "ddqn"),
        ("Mean TD only errs less than KL only", "q_error", mean_td, "below", kl),
    ]

    def means(variant, column):
        return [mean(of(seeds, variant, column)) for seeds in by_env.values()]

    def judged(text, found, claim):
        return [text, *(f"{with_interval(each)}: {verdict(each, claim)}" for each in found)]

    figures = [
        [f"{words} of `{variant}`", *map(with_interval, means(variant, column))]
        for words, column in (("Final return", final), ("Q error", "q_bias"))
        for variant in variants
    ]
    rows = []
    for text, column, first, claim, second in claims:
        pairs = ((of(s, first, column), of(s, second, column)) for s in by_env.values())
        rows.append(judged(text, [difference(*pair) for pair in pairs], claim))
    rows += [judged(f"`{v}` overestimates", means(v, "q_bias"), "above") for v in variants]
    return f"{table(['', *by_env], figures)}\n{table(['The claim', *by_env], rows)}"


TABLES = {
    "a1": a1,
    "a2": a2,
    "a3": a3,
    "a4": a4,
    "minatar": lambda: paper_b("mutual-minatar", "clipped_return"),
    "lander": lambda: paper_b("mutual-lander", "return"),
}


def page():
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n\n{TABLES[found[1]]()}\n<!-- end -->",
        (HERE / "README.md").read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    (HERE / "README.md").write_text(page(), encoding="utf-8")
