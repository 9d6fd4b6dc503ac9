"""Playing whole episodes with a fixed policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from valuerl.envs.pool import EpisodeSeeds
from valuerl.errors import RunError
from valuerl.runs.evaluation import Evaluation, Played
from valuerl.runs.policy import Policy
from valuerl.runs.q_bias import q_errors
from valuerl.seeds import Stream, generator

MOST_SLOTS = 16


@dataclass(frozen=True)
class Evaluator:
    pool: Any  # From `Source.episode_pool`.
    protocol: str
    poll: Callable[[], None] = lambda: None  # Called at each step. It may raise, to stop.

    def evaluate(self, policy: Policy, episodes: int, seed: int, stream: Stream) -> Evaluation:
        played = self.play(policy, episodes, seed, stream)
        if policy.model.architecture.soft:  # Its values describe its soft policy.
            sampled = self.play(policy, episodes, seed, stream, soft=True)
            played = [Played(*a[:4], *b[4:]) for a, b in zip(played, sampled, strict=True)]
        epsilon = policy.conditions.eval_epsilon
        acting = f"ε-greedy with ε = {epsilon:g}" if epsilon else "greedy"
        return Evaluation(tuple(played), f"{self.protocol}; {acting}")

    def play(
        self,
        policy: Policy,
        episodes: int,
        seed: int,
        stream: Stream,
        soft: bool = False,
    ) -> list[Played]:
        """Each slot plays its own share of the episodes, so short ones are not favoured."""
        pool, now, spaces, conditions = self.pool, self.pool.now, policy.spaces, policy.conditions
        slots = len(now.first)
        pool.begin(EpisodeSeeds(seed, stream, int(soft), slots))
        rng = generator(seed, stream, soft)
        epsilon = 0.0 if soft else conditions.eval_epsilon
        episode_of = list(range(slots))
        steps: list[list[tuple[float, float, float]]] = [[] for _ in range(slots)]
        played: dict[int, Played] = {}
        while active := [slot for slot in range(slots) if episode_of[slot] < episodes]:
            self.poll()
            rows = slice(None) if len(active) == slots else np.array(active)
            seen = now.rows(rows)
            noise = policy.model.draw_noise(rng, len(active))
            choice = policy.choose(seen.observation, seen.mask, noise, soft, epsilon)
            pool.step(spaces.actions.to_env(choice.action), active)
            if fault := spaces.fault(now.rows(rows)):
                raise RunError(f"In evaluation, {fault}.")
            for slot, q, entropy in zip(
                active, choice.q.tolist(), choice.entropy.tolist(), strict=True
            ):
                if now.first[slot]:
                    continue
                steps[slot].append((q, now.reward[slot], entropy))
                ended = now.terminated[slot] or now.truncated[slot]
                if ended or len(steps[slot]) == conditions.eval_max_steps:
                    ending = bool(now.terminated[slot]), not ended
                    played[episode_of[slot]] = _summarise(policy, np.array(steps[slot]), *ending)
                    steps[slot], episode_of[slot] = [], episode_of[slot] + slots
                    pool.cut([slot])
        return [played[episode] for episode in range(episodes)]

    def best_member(self, policy: Policy, episodes: int, seed: int) -> tuple[int, Policy]:
        """The member with the highest return, on episodes that score nothing else."""
        model, members = policy.model, policy.model.architecture.critics
        if model.actor is not None or members == 1:
            return 0, policy
        singles = [Policy(model.member(index), policy.conditions) for index in range(members)]
        scores = [
            sum(e.score for e in self.play(single, episodes, seed, Stream.SELECTION))
            for single in singles
        ]
        best = scores.index(max(scores))
        return best, singles[best]


def _summarise(policy: Policy, steps: np.ndarray, terminated: bool, capped: bool) -> Played:
    q, rewards, entropy = steps.T
    clipped, conditions = rewards.clip(-1, 1), policy.conditions
    bonuses = entropy * (float(policy.model.alpha) if policy.model.architecture.soft else 0)
    learned = clipped if conditions.clip_rewards else rewards
    errors = q_errors(q, learned, bonuses, conditions.gamma, terminated)
    scores = float(rewards.sum()), float(clipped.sum())
    return Played(*scores, len(q), capped, float(errors.sum()), len(errors), len(q))
