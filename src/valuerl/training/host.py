"""The driver for simulators outside JAX: one compiled call between their steps."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from valuerl.agents.agent import Agent
from valuerl.agents.models import Mask, Model
from valuerl.arrays import Array, Observation
from valuerl.envs.pool import EpisodeSeeds, Pool, Trace
from valuerl.errors import RunError
from valuerl.seeds import Stream
from valuerl.training.collection import Dials, Trajectory, act


class HostCollector:
    def __init__(self, agent: Agent, pool: Pool) -> None:
        self._pool, self._spaces, s = pool, agent.architecture.spaces, agent.settings
        self._seeds = EpisodeSeeds(s.seed, Stream.TRAINING_EPISODES, 0, s.num_envs)
        pool.begin(self._seeds)

        def packed_act(
            structure: Any, weights: list[Array], observation: Observation, mask: Mask, dials: Array
        ) -> Float[Array, "envs n"]:
            acted = act(agent, structure.unflatten(weights), observation, mask, dials)
            return jnp.column_stack([column.astype(jnp.float32) for column in acted])

        self._act = jax.jit(packed_act, static_argnums=0)

    def collect(self, actor: Model, dials: Dials, steps: int, key: np.ndarray) -> Trajectory:
        pool, spaces, now = self._pool, self._spaces, self._pool.now
        weights, structure = jax.tree.flatten(actor)
        record = spaces.blank_step(*dials.shape[:2], stored=True)
        actions = spaces.blank_action(*dials.shape[:2])
        acted = np.empty((*dials.shape[:2], actions[0, 0].size + 2), np.float32)
        newest = zip(spaces.leaves, now.observation, strict=True)
        kept = now._replace(
            observation=tuple(x[:, -1] if leaf.stacked else x for leaf, x in newest)
        )
        copies = list(zip(record.arrays(), kept.arrays(), strict=True))

        def step_count(t: int) -> int:
            return steps + int((~record.first[:t]).sum())

        for t in range(len(dials)):
            acted[t] = self._act(structure, weights, now.observation, now.mask, dials[t])
            actions[t] = acted[t, :, :-2].reshape(actions.shape[1:])
            try:
                pool.step(spaces.actions.to_env(actions[t]))
            except Exception as error:
                error.add_note(f"The environment failed just after step {step_count(t):,}.")
                raise
            for recorded, current in copies:
                recorded[t] = current
            if fault := spaces.fault(now):
                raise RunError(f"At step {step_count(t + 1):,}, {fault}.")
        return Trajectory(actions, acted[..., -2], acted[..., -1] > 0, record)

    def snapshot(self) -> dict[str, np.ndarray]:
        traces, now = self._pool.traces(), self._pool.now
        return {
            "traces": np.array([trace[:3] for trace in traces], np.int64),
            "position": np.array(self._seeds.position),
            "ended": now.terminated | now.truncated,
            **{f"actions.{i}": t.actions for i, t in enumerate(traces) if t.actions is not None},
        }

    def restore(self, snapshot: dict[str, np.ndarray], position: int) -> int:
        traces = [
            Trace(turn, start_digest, digest, snapshot.get(f"actions.{i}"))
            for i, (turn, start_digest, digest) in enumerate(snapshot["traces"].tolist())
        ]
        self.restart(int(snapshot["position"]))
        continued = np.array(self._pool.restore(traces, position))
        return int((~continued & ~snapshot["ended"]).sum())

    def restart(self, position: int) -> None:
        self._seeds = replace(self._seeds, position=position)
        self._pool.begin(self._seeds)
