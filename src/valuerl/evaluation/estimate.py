"""A policy's value, from logged episodes that it did not learn from.

The policy is played through the log: each of its decisions goes on as the nearest logged ones with
a like action did. Its Q-values correct for the distance to those, as in bias-corrected matching,
and a jackknife over the episodes gives the interval.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from valuerl import figures
from valuerl.agents.algorithm import Algorithm
from valuerl.arrays import Array
from valuerl.data.log import Log
from valuerl.figures import Estimate
from valuerl.policy import Policy
from valuerl.seeds import Stream, generator

FEWEST_EPISODES, MOST_STEPS = 10, 40_000  # That are held out.
LONGEST = 1_000, 100  # Longer episodes are cut to the first of these that gives enough pieces.
NEIGHBOURS = 8
FAR = 0.5  # In deviations of the features.
MOST_FAR = 0.1  # The share of the policy's decisions that may have no logged one nearer than that.
MOST_DRIFT = 1.0
FEWEST_STEPS = 50  # On which the estimate must rest, counted by their weights.
APART = 1e4  # The distance between two discrete actions.
GROUPS = 20
Values = Float[np.ndarray, " 1+groups"]  # From all episodes, and then without each group of them.


class Unsupported(Exception):
    """The log can't support an estimate. The message is a clause that says why."""


class Holdout(NamedTuple):
    log: Log | None
    logged_returns: Float[np.ndarray, " episodes"]  # Of the whole log, cut up in the same way.
    refusal: str = ""  # Why nothing is held out.


def why_no_estimate(algorithm: Algorithm) -> str:
    """Empty unless that is known before training."""
    if algorithm.spaces.has_images or algorithm.settings.network:
        return "nothing tells which observations are alike, for images or a network of your own"
    if algorithm.settings.memory:
        return "a policy with memory can't be pieced together from other episodes"
    return ""


def hold_out(log: Log, share: float, seed: int, refusal: str = "") -> tuple[Log, Holdout]:
    """The part to learn from, and the rest. Where no estimate can come, all is learned from."""
    for longest in LONGEST if share and not refusal else ():
        starts, lengths = log.pieces(longest)
        count = round(len(starts) * min(share, MOST_STEPS / log.transitions))
        if count >= FEWEST_EPISODES:
            is_held = generator(seed, Stream.HOLDOUT).permutation(len(starts)) < count
            rest, held = (log.spans(starts[x], lengths[x]) for x in (~is_held, is_held))
            return rest, Holdout(held, np.append(rest.returns, held.returns))
    too_few = (
        f"the log is too short to hold out {FEWEST_EPISODES} episodes, or as many stretches of "
        f"{LONGEST[-1]} steps"
    )
    return log, Holdout(None, log.returns, refusal or (too_few if share else "holdout is 0"))


def estimate(
    policy: Policy, holdout: Holdout, baseline: tuple[str, Callable[[Log], Array]] | None = None
) -> dict[str, Any]:
    """The entry of result.json. A baseline has its name, and gives its action for each row."""
    log, logged = holdout.log, figures.mean(holdout.logged_returns)
    entry: dict[str, Any] = {"value": None, "interval": None, "logged": _entry(logged)}
    if log is None:
        return entry | {"reason": holdout.refusal}
    matcher = _Matcher(policy, log)
    entry |= {"episodes": len(log.starts), "horizon": int(log.lengths.max())}
    try:
        ours = matcher.values(np.asarray(policy.model.best_action(*log.steps[:2])))
    except Unsupported as reason:
        return entry | {"reason": str(reason)}
    value = ours.estimate()
    reach = np.hypot(value.high - value.value, logged.high - logged.value)
    gain = value.value - logged.value
    entry |= _entry(value) | {"gain": _entry(Estimate(gain, gain - reach, gain + reach))}
    if baseline:
        name, act = baseline
        try:
            theirs = matcher.values(act(log))
        except Unsupported as reason:
            return entry | {"baseline": {"name": name, "value": None, "reason": str(reason)}}
        difference = _Played(ours.values - theirs.values, ours.correction - theirs.correction)
        found = _entry(theirs.estimate()) | {"difference": _entry(difference.estimate())}
        entry["baseline"] = {"name": name, **found}
    return entry


def _entry(x: Estimate) -> dict[str, Any]:
    return {"value": x.value, "interval": [x.low, x.high] if np.isfinite(x.low) else None}


class _Played(NamedTuple):
    values: Values
    correction: float  # What the Q-values added. They may be wrong by as much.

    def estimate(self) -> Estimate:
        value, others = float(self.values[0]), self.values[1:]
        noise = figures.margin((len(others) - 1) * others.std(ddof=1), len(others))
        reach = float(noise + abs(self.correction))
        return Estimate(value, value - reach, value + reach)


@dataclass
class _Matcher:
    """A row stands for its state. One that is no episode's first also for the step into it."""

    policy: Policy
    log: Log

    def __post_init__(self) -> None:
        from scipy.spatial import KDTree

        steps, model = self.log.steps, self.policy.model
        self.inputs = model.inputs(steps.observation)
        states = np.concatenate(self.inputs.vectors, -1)
        is_reading = np.concatenate(
            [[x.kind == "vector"] * x.width for x in self.log.spaces.leaves]
        )
        self.states = states / np.where(is_reading & (states.std(0) > 0), states.std(0), 1)
        # Equal decisions count as one point, so that all of them are used, however many they are.
        self.ends = np.flatnonzero(~steps.first)
        taken = np.roll(self.log.action, -1, 0)
        points, self.point_of, self.counts = _distinct(self._points(taken)[self.ends - 1])
        self.tree, self.q_taken = KDTree(points), self._q(taken)[self.ends - 1]

    def values(self, action: Array) -> _Played:
        asked, asked_by, _ = _distinct(self._points(action))
        near, distance = self._nearest(asked)
        episodes = len(self.log.starts)
        groups = np.arange(episodes) % min(GROUPS, episodes)
        # A step that is left out keeps a trace of weight, for the decisions that have no other.
        kept = np.where(groups[:, None] == np.arange(-1, groups.max() + 1)[None], 1e-6, 1)

        visits, uses, _ = (x[:, 0] for x in self._follow(near, asked_by, kept[:, :1]))
        if (far := visits[distance > FAR].sum() / visits.sum()) > MOST_FAR:
            raise Unsupported(f"{far:.0%} of its decisions are unlike any in the held-out episodes")
        if (effective := uses.sum() ** 2 / (uses**2).sum()) < FEWEST_STEPS:
            raise Unsupported(f"it would rest on only about {effective:.0f} held-out steps")
        if self._drift(asked, near, visits) > MOST_DRIFT:
            raise Unsupported("too many of its states fall between those of the held-out episodes")

        visits, uses, left = self._follow(near, asked_by, kept)
        q_asked = np.zeros(len(asked))
        q_asked[asked_by] = self._q(action)
        # Leaps can draw an episode out past the longest. Unless a cut is due, Q tells the rest.
        correction = q_asked @ (visits + left) - self.q_taken @ uses
        return _Played(self.log.steps.reward[self.ends] @ uses + correction, float(correction[0]))

    def _follow(
        self, near: Any, asked_by: Int[np.ndarray, " rows"], kept: Float[np.ndarray, "episodes k"]
    ) -> tuple[Array, Array, Array]:
        """How often an episode makes each decision, uses each logged step, and is left at each."""
        log, count = self.log, near.shape[0]
        going = ~log.steps.terminated[self.ends]
        to_asked = _one_hot(asked_by[self.ends], count).multiply(going[None]).tocsr()
        weight, backwards = np.repeat(kept, log.lengths, 0), near.T.tocsr()
        mass = near @ (_one_hot(self.point_of, len(self.counts)) @ weight)

        def used_by(decisions: Array) -> Array:
            return weight * (backwards @ (decisions / mass))[self.point_of]

        here = _one_hot(asked_by[log.starts], count) @ (kept / kept.sum(0)[None])
        visits, (*shares, beyond) = np.zeros_like(here), self._not_cut()
        for share in shares:
            visits += share * here
            here = to_asked @ used_by(here)
        return visits, used_by(visits), beyond * here

    def _drift(self, asked: Array, near: Any, visits: Float[np.ndarray, " n"]) -> float:
        """How far a feature strays in an episode by the leaps to logged states, in its deviations.

        Leaps do no harm where they drown in the randomness of the process's own steps.
        """
        states, ends = self.states.astype(float), self.ends
        shares = near @ _one_hot(self.point_of, len(self.counts))
        here, step = states[ends - 1], states[ends] - states[ends - 1]
        moments = (shares @ x / shares.sum(1)[:, None] for x in (here, here**2, step, step**2))
        mean, square, mean_step, square_step = moments
        own = asked[:, : states.shape[1]]
        excess = (square - 2 * mean * own + own**2) - (square_step - mean_step**2)
        return float((visits @ excess).clip(0).max() ** 0.5)

    def _points(self, action: Array) -> Float[np.ndarray, "rows n"]:
        columns, choices = action.reshape(len(action), -1), self.policy.spaces.choices
        is_choice = np.arange(columns.shape[1]) < (choices.indices if choices else 0)
        # An amount counts in the deviations of a uniform one.
        return np.concatenate([self.states, np.where(is_choice, APART, 3**0.5) * columns], 1)

    def _q(self, action: Array) -> Float[np.ndarray, " rows"]:
        model = self.policy.model
        if action.dtype.kind == "f":
            return np.asarray(model.q_values(self.inputs, action), float)
        values = model.values(self.inputs)
        taken = np.take_along_axis(np.asarray(values.centred), action[..., None], -1)
        summed = values._replace(centred=taken.reshape(len(action), -1).sum(1))
        return np.asarray(model.uncentred(summed), float)

    def _nearest(self, asked: Float[np.ndarray, "n width"]) -> tuple[Any, Float[np.ndarray, " n"]]:
        """For each decision, the fewest nearest points that hold enough logged ones."""
        ranks = list(range(1, min(NEIGHBOURS, len(self.counts)) + 1))
        distance, found = self.tree.query(asked, ranks, eps=0.5)
        before = self.counts[found].cumsum(1) - self.counts[found]
        used = (before < NEIGHBOURS) & (distance <= distance[:, :1] + FAR)
        return _ones(used.nonzero()[0], found[used], (len(asked), len(self.counts))), distance[:, 0]

    def _not_cut(self) -> Float[np.ndarray, " horizon+1"]:
        """Kaplan and Meier's chance that no cut has come before each step, or the one after."""
        lengths = self.log.lengths
        ended = np.bincount(lengths)
        cut = np.bincount(lengths[~self.log.terminated], minlength=len(ended))
        at_risk = len(lengths) - ended.cumsum() + cut
        return np.cumprod(1 - cut / at_risk.clip(1))


def _distinct(rows: Float[np.ndarray, "n width"]) -> tuple[Any, Any, Any]:
    return np.unique(rows, axis=0, return_inverse=True, return_counts=True)


def _one_hot(places: Int[np.ndarray, " n"], size: int) -> Any:
    """As [size, n], which sums a vector's entries by their places."""
    return _ones(places, np.arange(len(places)), (size, len(places)))


def _ones(
    rows: Int[np.ndarray, " n"], columns: Int[np.ndarray, " n"], shape: tuple[int, int]
) -> Any:
    from scipy.sparse import csr_array  # Here, so that no other run waits for it.

    return csr_array((np.ones(len(rows)), (rows, columns)), shape)
