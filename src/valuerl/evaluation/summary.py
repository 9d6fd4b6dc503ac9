"""Scores and finished runs in plain words."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from valuerl.envs.layers import WRAPPED_REWARDS
from valuerl.figures import counted, mean, number, to_its_precision


def describe_run(result: Mapping[str, Any]) -> Iterator[str]:
    """From the content of result.json."""
    steps, kept = result["steps"], result.get("policy_step")
    yield (
        f"Finished: {steps:,} steps and {result['updates']:,} updates in "
        f"{result['wall_seconds']:,.1f} s"
    )
    if kept not in (None, steps):
        yield f"The policy is the checkpoint of step {kept:,}: later ones scored less."
    else:
        yield "The policy is the last checkpoint."
    if result["final"]:
        yield from describe_scores(result["final"], result.get("random_returns"))
    yield from result.get("notes", ())
    if result.get("verdict"):
        yield result["verdict"]["text"]


def describe_scores(scores: Mapping[str, Any], random: list[float] | None = None) -> Iterator[str]:
    """From `Evaluation.to_dict`."""
    episodes = len(scores["returns"])
    distinct = scores.get("distinct_episodes", episodes)
    repeated = f", of which {distinct:,} distinct" if distinct < episodes else ""
    yield f"Score: {_mean(scores['returns'])} over {counted(episodes, 'fresh episode')}{repeated}"
    if random:
        yield f"Random actions: {_mean(random)} on the same episodes"
    raw = "" if WRAPPED_REWARDS in scores["protocol"] else "; raw returns"
    yield f"Protocol: {scores['protocol']}{raw}"
    yield f"With rewards clipped to ±1: {number(scores['mean_clipped_return'])}"
    if scores["q_bias"] is None:
        yield "Q bias: unknown, since every episode was cut and nothing is discounted"
    else:
        sign = "+" if scores["q_bias"] > 0 else ""
        share = scores["q_bias_share"]
        seen = f", from returns of which {share:.0%} was seen" if share < 0.9 else ""
        yield f"Q bias: {sign}{number(scores['q_bias'])}{seen}"
    if capped := scores["capped_episodes"]:
        yield f"Cut at the step cap, for want of an ending: {counted(capped, 'episode')}"


def _mean(returns: list[float]) -> str:
    value, low, high = to_its_precision(mean(np.array(returns)))
    return f"{value} (95% interval {low} to {high})" if len(returns) > 1 else value
