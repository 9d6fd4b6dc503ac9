"""Scores and finished runs in plain words."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from valuerl.envs.layers import WRAPPED_REWARDS
from valuerl.figures import Estimate, counted, mean, number, to_its_precision


def describe_run(result: Mapping[str, Any]) -> Iterator[str]:
    """From the content of result.json."""
    steps, kept = result["steps"], result.get("policy_step")
    work = f"{result['updates']:,} updates"
    work = f"{work} from the log alone" if result.get("offline") else f"{steps:,} steps and {work}"
    yield f"Finished: {work} in {result['wall_seconds']:,.1f} s"
    if kept not in (None, steps):
        yield f"The policy is the checkpoint of step {kept:,}: later ones scored less."
    else:
        yield "The policy is the last checkpoint."
    if result["final"]:
        final = result["final"] | {"baseline": result.get("baseline")}
        yield from describe_scores(final, result.get("random_returns"))
    if result.get("estimate"):
        yield from _describe_estimate(result["estimate"])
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
    if baseline := scores.get("baseline"):
        yield f"Baseline {baseline['name']}: {_mean(baseline['returns'])} on the same episodes"
        yield _against("the baseline", baseline["difference"], "More episodes may tell.")
    for key, sums in scores.get("tracked", {}).items():
        theirs = f"; the baseline has {_mean(baseline['tracked'][key])}" if baseline else ""
        never = "" if any(sums) else ", so either it stayed 0 or info has no such key"
        yield f"Tracked {key}: {_mean(sums)} an episode{never}{theirs}"
    raw = "" if WRAPPED_REWARDS in scores["protocol"] else "; raw returns"
    yield f"Protocol: {scores['protocol']}{raw}"
    yield f"With rewards clipped to ±1: {number(scores['mean_clipped_return'])}"
    if scores["q_bias"] is None and "name" not in scores:
        yield "Q bias: unknown, since every episode was cut and nothing is discounted"
    elif scores["q_bias"] is not None:
        sign = "+" if scores["q_bias"] > 0 else ""
        share = scores["q_bias_share"]
        seen = f", from returns of which {share:.0%} was seen" if share < 0.9 else ""
        yield f"Q bias: {sign}{number(scores['q_bias'])}{seen}"
    if capped := scores["capped_episodes"]:
        yield f"Cut at the step cap, for want of an ending: {counted(capped, 'episode')}"


def _describe_estimate(entry: Mapping[str, Any]) -> Iterator[str]:
    if entry["value"] is None:
        yield f"No estimate of the policy's value: {entry['reason']}."
    else:
        yield (
            f"Estimated value: {_shown(entry)} over up to {counted(entry['horizon'], 'step')}, "
            f"from {counted(entry['episodes'], 'held-out episode')}"
        )
    yield f"The logged behaviour: {_shown(entry['logged'])}"
    if entry["value"] is not None:
        yield _against("the logged behaviour", entry["gain"], "A longer log may tell.")
    if (baseline := entry.get("baseline")) and baseline["value"] is None:
        yield f"No estimate for the baseline {baseline['name']}: {baseline['reason']}."
    elif baseline:
        yield f"Baseline {baseline['name']}, estimated likewise: {_shown(baseline)}"
        yield _against("the baseline", baseline["difference"], "A longer log may tell.")


def _against(other: str, difference: Mapping[str, Any], advice: str) -> str:
    low, high = difference["interval"] or (0, 0)
    said = "is better" if low > 0 else "is worse" if high < 0 else "can't be told from it"
    more = f" {advice}" if low < 0 < high or not difference["interval"] else ""
    sign = "+" if difference["value"] > 0 else ""
    return f"Against {other}: {sign}{_shown(difference)}, so the policy {said}.{more}"


def _shown(entry: Mapping[str, Any]) -> str:
    value, low, high = to_its_precision(Estimate(entry["value"], *entry["interval"] or ()))
    return f"{value} (95% interval {low} to {high})" if entry["interval"] else value


def _mean(returns: list[float]) -> str:
    value, *interval = mean(np.array(returns))
    return _shown({"value": value, "interval": interval if len(returns) > 1 else None})
