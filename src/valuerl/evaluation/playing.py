"""Playing whole episodes with a fixed policy."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal
from zlib import crc32

import numpy as np

from valuerl import behaviors
from valuerl.agents import memory
from valuerl.agents.models import Choice
from valuerl.envs.pool import EpisodeSeeds
from valuerl.errors import RunError
from valuerl.evaluation.q_bias import q_errors
from valuerl.evaluation.scores import Evaluation, Played
from valuerl.policy import Policy
from valuerl.seeds import Stream, generator
from valuerl.spaces.described import Step

MOST_SLOTS = 16
Acting = Literal["greedy", "soft", "random"]


@dataclass
class _Episode:
    number: int
    steps: list[tuple[float, float, float]] = field(default_factory=list)  # Q, reward, entropy.
    digest: int = 0
    tracked: Any = 0  # The sums of the tracked figures.


@dataclass(frozen=True)
class Evaluator:
    pool: Any  # From `Source.episode_pool`.
    protocol: str
    poll: Callable[[], None] = lambda: None  # Called at each step. It may raise, to stop.

    def evaluate(self, policy: Policy, episodes: int, seed: int, stream: Stream) -> Evaluation:
        played = self.play(policy, episodes, seed, stream)
        if policy.model.architecture.soft:  # Its values describe its soft policy.
            sampled = self.play(policy, episodes, seed, stream, "soft")
            played = [
                greedy._replace(q_error=x.q_error, q_steps=x.q_steps, q_visited=x.q_visited)
                for greedy, x in zip(played, sampled, strict=True)
            ]
        epsilon = policy.conditions.eval_epsilon
        acting = f"ε-greedy with ε = {epsilon:g}" if epsilon else "greedy"
        return Evaluation(tuple(played), f"{self.protocol}; {acting}")

    def play(
        self, policy: Policy, episodes: int, seed: int, stream: Stream, acting: Acting = "greedy"
    ) -> list[Played]:
        """Each slot plays its own share of the episodes, so short ones are not favoured."""
        pool, now, spaces = self.pool, self.pool.now, policy.spaces
        slots, soft = len(now.first), acting == "soft"
        pool.begin(seeds := EpisodeSeeds(seed, stream, int(soft), slots))
        rng, rng_at_cuts = generator(seed, stream, soft), generator(seed, stream, soft, 1)
        under_way = [_Episode(slot) for slot in range(slots)]
        played: dict[int, Played] = {}
        player = _Player(policy, acting, slots)
        while active := [slot for slot in range(slots) if under_way[slot].number < episodes]:
            self.poll()
            rows = slice(None) if len(active) == slots else np.array(active)
            choice = player.choose(now, rows, rng)
            pool.step(spaces.actions.to_env(choice.action), active)
            if spaces.fault(now.rows(rows)):
                slot = next(slot for slot in active if spaces.fault(now.rows([slot])))
                number, steps = under_way[slot].number, under_way[slot].steps
                raise RunError(
                    f"In evaluation, {spaces.fault(now.rows([slot]))}: at step "
                    f"{len(steps) + (not now.first[slot]):,} of the episode with seed "
                    f"{seeds.of(slot, number // slots)}."
                )
            for slot, q, entropy in zip(
                active, choice.q.tolist(), choice.entropy.tolist(), strict=True
            ):
                episode = under_way[slot]
                for leaf in now.observation:
                    episode.digest = crc32(leaf[slot : slot + 1], episode.digest)
                if now.first[slot]:
                    continue
                episode.steps.append((q, now.reward[slot], entropy))
                if now.tracked is not None:
                    episode.tracked = episode.tracked + now.tracked[slot]
                ended = now.terminated[slot] or now.truncated[slot]
                if ended or len(episode.steps) == policy.conditions.eval_max_steps:
                    following = None
                    if not now.terminated[slot]:
                        following = player.choose(now, [slot], rng_at_cuts)
                    played[episode.number] = _summarise(policy, episode, following, not ended)
                    under_way[slot] = _Episode(episode.number + slots)
                    pool.cut([slot])
        return [played[episode] for episode in range(episodes)]

    def best_member(self, policy: Policy, episodes: int, seed: int) -> tuple[int, Policy]:
        """The member with the highest return, on episodes that score nothing else."""
        if len(members := policy.model.members()) == 1:
            return 0, policy
        singles = [Policy(member, policy.conditions) for member in members]
        scores = [
            sum(e.score for e in self.play(single, episodes, seed, Stream.SELECTION))
            for single in singles
        ]
        best = scores.index(max(scores))
        return best, singles[best]


class _Player:
    """A policy in some slots, with a memory for each if it has one."""

    def __init__(self, policy: Policy, acting: Acting, slots: int) -> None:
        self._policy, self._acting = policy, acting
        self._memory = memory.empty(policy.model, slots) if policy.has_memory else None

    def choose(self, now: Step, rows: Any, rng: np.random.Generator) -> Choice:
        policy, seen, soft = self._policy, now.rows(rows), self._acting == "soft"
        count = len(seen.first)
        if self._acting == "random":
            action = behaviors.at_random(policy.spaces.actions, seen.mask, count, rng)
            return Choice(action, np.full(count, np.nan), np.zeros(count))
        epsilon = 0.0 if soft else policy.conditions.eval_epsilon
        how = seen.mask, policy.model.draw_noise(rng, count), soft, epsilon
        if self._memory is None:
            return policy.choose(seen.observation, *how)
        known = policy.remember(self._memory[rows], seen.observation, seen.reward, seen.first)
        choice = policy.choose(known, *how)
        self._memory[rows] = memory.having_taken(policy.model.architecture, known, choice.action)
        return choice


def _summarise(policy: Policy, episode: _Episode, following: Choice | None, capped: bool) -> Played:
    """`following` is what the policy would have done next, if the episode was cut."""
    q, rewards, entropy = np.array(episode.steps).T
    clipped, conditions = rewards.clip(-1, 1), policy.conditions
    alpha = float(policy.model.alpha) if policy.model.architecture.soft else 0
    tail = None if following is None else float(following.q[0] + alpha * following.entropy[0])
    learned = clipped if conditions.clip_rewards else rewards
    errors, seen = q_errors(q, learned, alpha * entropy, conditions.gamma, tail)
    scores, digest = (rewards.sum(), clipped.sum()), crc32(rewards.tobytes(), episode.digest)
    bias = float(errors.sum()), float(seen.sum()), len(q)
    tracked = dict(zip(policy.spaces.tracked, np.ravel(episode.tracked).tolist(), strict=False))
    return Played(float(scores[0]), float(scores[1]), len(q), capped, digest, *bias, tracked)
