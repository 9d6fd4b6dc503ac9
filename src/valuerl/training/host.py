"""The driver for simulators outside JAX: one compiled call between their steps."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from valuerl.agents.algorithm import Algorithm
from valuerl.arrays import Array
from valuerl.envs.base import Source
from valuerl.envs.pool import EpisodeSeeds, Pool, Trace
from valuerl.errors import RunError
from valuerl.networks.pytree import from_named, to_named
from valuerl.seeds import Stream
from valuerl.spaces.described import Spaces
from valuerl.training.axis import RunAxis
from valuerl.training.collection import Request, Trajectory, act, first_kept


class HostCollector:
    def __init__(self, algorithm: Algorithm, axis: RunAxis) -> None:
        self._settings, self._spaces, self._axis = algorithm.settings, algorithm.spaces, axis
        self._pools: dict[int, Pool] = {}
        self._seeds: dict[int, EpisodeSeeds] = {}
        self._carried = axis.stack({0: first_kept(algorithm)})

        def packed_act(structure: Any, weights: list[Array], seen: Any, *how: Any) -> Any:
            *columns, carried = act(algorithm, structure.unflatten(weights), *seen, *how)
            return jnp.column_stack([column.astype(jnp.float32) for column in columns]), carried

        self._act = jax.jit(
            lambda structure, *arrays: axis.map(partial(packed_act, structure))(*arrays),
            static_argnums=0,
        )

    def join(self, run: int, seed: int, source: Source, closing: ExitStack) -> None:
        s = self._settings
        self._pools[run] = source.training_pool(s.num_envs, self._spaces, s.env_workers)
        closing.callback(self._pools[run].close)
        self._seeds[run] = EpisodeSeeds(seed, Stream.TRAINING_EPISODES, 0, s.num_envs)
        self.restart(run, 0)

    def collect(self, requests: Mapping[int, Request]) -> dict[int, Trajectory | Exception]:
        axis, carries = self._axis, self._carried is not None
        weights, structure = jax.tree.flatten(axis.stack({r: x.actor for r, x in requests.items()}))
        exploration = axis.stack({run: x.exploration for run, x in requests.items()})
        going = {run: _Recorder(self._pools[run], self._spaces, x) for run, x in requests.items()}
        outcomes: dict[int, Any] = {run: recorder.trajectory for run, recorder in going.items()}
        nows = {run: self._pools[run].now for run in requests}
        seen = {
            run: (x.observation, x.mask, *((x.first, x.reward) if carries else (None, None)))
            for run, x in nows.items()
        }
        for t, how in enumerate(np.moveaxis(exploration, -3, 0)):
            packed, self._carried = self._act(
                structure, weights, axis.stack(seen), how, self._carried
            )
            acted = np.asarray(packed)
            for run in list(going):
                try:
                    going[run].step(t, axis.pick(acted, run))
                except Exception as error:
                    outcomes[run] = error
                    del going[run], seen[run]
            if not going:
                break
        return outcomes

    def snapshot(self, run: int) -> dict[str, np.ndarray]:
        traces, now = self._pools[run].traces(), self._pools[run].now
        return {
            "traces": np.array([trace[:3] for trace in traces], np.int64),
            "position": np.array(self._seeds[run].position),
            "ended": now.terminated | now.truncated,
            **({} if self._carried is None else {"first": now.first, "reward": now.reward}),
            **{f"actions.{i}": t.actions for i, t in enumerate(traces) if t.actions is not None},
            **to_named(self._axis.pick(self._carried, run), "carried."),
        }

    def restore(self, run: int, snapshot: dict[str, np.ndarray], position: int) -> int:
        traces = [
            Trace(turn, start_digest, digest, snapshot.get(f"actions.{i}"))
            for i, (turn, start_digest, digest) in enumerate(snapshot["traces"].tolist())
        ]
        carried = from_named(self._carried, snapshot, "carried.")
        self._carried = self._axis.put(self._carried, run, carried)
        self.restart(run, int(snapshot["position"]))
        continued = np.array(self._pools[run].restore(traces, position))
        if "first" in snapshot:  # Acting reads these, and replaying an episode doesn't set both.
            now = self._pools[run].now
            now.first[:], now.reward[:] = snapshot["first"], snapshot["reward"]
        return int((~continued & ~snapshot["ended"]).sum())

    def restart(self, run: int, position: int) -> None:
        self._seeds[run] = replace(self._seeds[run], position=position)
        self._pools[run].begin(self._seeds[run])


class _Recorder:
    """Steps one run's pool, and keeps what it answers."""

    def __init__(self, pool: Pool, spaces: Spaces, request: Request) -> None:
        self._pool, self._spaces, self._steps = pool, spaces, request.steps
        shape, now = request.exploration.shape[:2], pool.now
        record = spaces.blank_step(*shape, stored=True)
        figures = np.empty(shape, np.float32), np.empty(shape, bool)
        self.trajectory = Trajectory(spaces.blank_action(*shape), *figures, record)
        newest = zip(spaces.leaves, now.observation, strict=True)
        kept = now._replace(
            observation=tuple(x[:, -1] if leaf.stacked else x for leaf, x in newest)
        )
        if request.cut:
            pool.cut(request.cut)  # type: ignore[attr-defined]
        self._copies = list(zip(record.arrays(), kept.arrays(), strict=True))

    def step(self, t: int, acted: Float[np.ndarray, "envs n"]) -> None:
        actions, entropy, greedy, _ = self.trajectory
        actions[t] = acted[:, :-2].reshape(actions.shape[1:])
        entropy[t], greedy[t] = acted[:, -2], acted[:, -1]
        try:
            self._pool.step(self._spaces.actions.to_env(actions[t]))
        except Exception as error:
            error.add_note(f"The environment failed just after step {self._step_count(t):,}.")
            raise
        for recorded, current in self._copies:
            recorded[t] = current
        if fault := self._spaces.fault(self._pool.now):
            raise RunError(f"At step {self._step_count(t + 1):,}, {fault}.")

    def _step_count(self, t: int) -> int:
        return self._steps + int((~self.trajectory.steps.first[:t]).sum())
