"""Writes the table of README.md from the studies beside it. A test fails while the two differ."""

import re
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from valuerl.figures import Estimate, with_interval
from valuerl.reports.measures import MEASURES

HERE = Path(__file__).parent


class Claim(NamedTuple):
    study: str
    variant: str
    against: str
    measure: str
    expected: str = "better"


class Finding(NamedTuple):
    figure: str
    seeds: str
    verdict: str


GREEDY, COOLED = "softq-epsilon-greedy", "boltzmann temperature_final=0.05"
CURVE, NOISE = "return_over_training", "return_lost_to_state_noise"
CLAIMS = {
    "Soft Q learns faster than discrete SAC": Claim("soft-q-a1", "softq", "discrete-sac", CURVE),
    "Soft Q learns faster if it acts ε-greedily": Claim("soft-q-a1", GREEDY, "softq", CURVE),
    "Cooled Boltzmann acting learns more slowly than ε-greedy": Claim(
        "soft-q-a2", COOLED, "epsilon-greedy", CURVE, "worse"
    ),
    "DQN solves the task sooner than Soft Q": Claim("soft-q-a3", "dqn", "softq", "steps_to_solve"),
    "State noise harms Soft Q and DQN alike": Claim("soft-q-a4", "softq", "dqn", NOISE, "alike"),
    "State noise harms SAC and DQN alike": Claim("soft-q-a4", "sac", "dqn", NOISE, "alike"),
    "Random actions harm Soft Q and DQN alike": Claim(
        "soft-q-a4", "softq", "dqn", "return_lost_to_action_disturb", "alike"
    ),
    "Mutual DDQN ends above DDQN": Claim(
        "mutual-atari-small", "mutual-ddqn", "ddqn", "final_clipped_return"
    ),
    "Mutual DDQN errs less than DDQN": Claim("mutual-atari-small", "mutual-ddqn", "ddqn", "q_bias"),
    "Mutual DDQN learns faster than DDQN": Claim("mutual-lander", "mutual-ddqn", "ddqn", CURVE),
    "Mean TD alone errs less than DDQN": Claim("mutual-lander", "mean-td-only", "ddqn", "q_bias"),
}


def decided(claim):
    """By the study's `[decide]`."""
    rows = pd.read_csv(HERE / claim.study / "decisions.csv")
    row = rows.set_index(["variant", "against", "measure"]).loc[claim[1:4]]
    gap = Estimate(row.difference, row.difference_low, row.difference_high)
    return Finding(with_interval(gap), str(row.seeds), row.verdict)


def pooled(claim):
    """By the study's report, over all of its games."""
    rows = pd.read_csv(HERE / claim.study / "comparisons.csv").query("envs.str.contains(';')")
    key = claim.variant, claim.against, MEASURES[claim.measure].name
    row = rows.set_index(["variant", "versus", "measure"]).loc[key]
    chance = Estimate(row.probability, row.probability_low, row.probability_high)
    said = {claim.variant: "better", claim.against: "worse"}.get(row.winner, "undecided")
    return Finding(f"P = {with_interval(chance)}", f"{row.fewest_seeds} or more a game", said)


def finding(claim):
    return decided(claim) if (HERE / claim.study / "decisions.csv").exists() else pooled(claim)


def table():
    rows = [["The claim", "Study", "Measure", "Our figure", "Seeds", "Verdict"], ["---"] * 6]
    for text, claim in CLAIMS.items():
        figure, seeds, said = finding(claim)
        words = {claim.expected: "**Holds**", "undecided": "Undecided"}
        study, measure = f"[{claim.study}]({claim.study})", MEASURES[claim.measure].name
        rows.append([text, study, measure, figure, seeds, words.get(said, f"**Fails:** {said}")])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page():
    old = (HERE / "README.md").read_text(encoding="utf-8")
    return re.sub(r"(?s)(?<=<!-- claims -->\n).*?(?=<!-- end -->)", f"\n{table()}\n", old)


if __name__ == "__main__":
    (HERE / "README.md").write_text(page(), encoding="utf-8")
