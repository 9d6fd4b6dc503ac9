"""The driver for simulators outside JAX: one compiled call between their steps."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Shaped

from valuerl.agents.algorithm import Algorithm
from valuerl.arrays import Array, Observation
from valuerl.envs.base import Source
from valuerl.envs.pool import EpisodeSeeds, Pool, Trace
from valuerl.errors import RunError
from valuerl.networks.pytree import from_named, to_named
from valuerl.seeds import Stream
from valuerl.spaces.described import Spaces, Step
from valuerl.training.axis import RunAxis
from valuerl.training.collection import Request, Trajectory, act, first_kept

BUT_OLDEST, BUT_NEWEST = slice(1, None), slice(-1)  # Of the frames in a stack.


class HostCollector:
    """A frame stack stays on the device, and each call brings only its newest frame."""

    def __init__(self, algorithm: Algorithm, axis: RunAxis) -> None:
        self._axis, self._leaves = axis, algorithm.spaces.leaves
        self._pools: dict[int, Pool] = {}
        self._spaces: dict[int, Spaces] = {}
        self._seeds: dict[int, EpisodeSeeds] = {}
        self._carried = axis.stack({0: first_kept(algorithm)})
        blank = algorithm.spaces.blank_step(algorithm.settings.num_envs)
        self._frames = axis.stack({0: self._frames_of(blank.observation, BUT_NEWEST)})

        def packed_act(
            structure: Any, weights: list[Array], seen: Any, how: Array, carried: Any, frames: Any
        ) -> Any:
            newest, mask, first, reward = seen
            observation = tuple(
                x if earlier is None else _stacked(earlier, x, first)
                for earlier, x in zip(frames, newest, strict=True)
            )
            actor = structure.unflatten(weights)
            acted = act(algorithm, actor, observation, mask, first, reward, how, carried)
            packed = jnp.column_stack([column.astype(jnp.float32) for column in acted[:3]])
            return packed, acted.carried, self._frames_of(observation, BUT_OLDEST)

        self._act = jax.jit(
            lambda structure, *arrays: axis.map(partial(packed_act, structure))(*arrays),
            static_argnums=0,
        )

    def join(self, run: int, own: Algorithm, source: Source, closing: ExitStack) -> None:
        s, self._spaces[run] = own.settings, own.spaces
        self._pools[run] = source.training_pool(s.num_envs, own.spaces, s.env_workers)
        closing.callback(self._pools[run].close)
        self._seeds[run] = EpisodeSeeds(s.seed, Stream.TRAINING_EPISODES, 0, s.num_envs)
        self.restart(run, 0)

    def collect(self, requests: Mapping[int, Request]) -> dict[int, Trajectory | Exception]:
        axis = self._axis
        weights, structure = jax.tree.flatten(axis.stack({r: x.actor for r, x in requests.items()}))
        exploration = axis.stack({run: x.exploration for run, x in requests.items()})
        going = {r: _Recorder(self._pools[r], self._spaces[r], x) for r, x in requests.items()}
        outcomes: dict[int, Any] = {run: recorder.trajectory for run, recorder in going.items()}
        seen = {run: self._seen(recorder.newest) for run, recorder in going.items()}

        def fail(run: int, error: Exception) -> None:
            outcomes[run] = error
            del going[run], seen[run]

        for t, how in enumerate(np.moveaxis(exploration, -3, 0)):
            packed, self._carried, self._frames = self._act(
                structure, weights, axis.stack(seen), how, self._carried, self._frames
            )
            acted = np.asarray(packed)
            # Every pool is sent its actions before any is waited for, so that they step at once.
            for run in list(going):
                try:
                    going[run].send(t, axis.pick(acted, run))
                except Exception as error:
                    fail(run, error)
            for run in list(going):
                try:
                    going[run].receive(t)
                except Exception as error:
                    fail(run, error)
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
        frames = self._frames_of(self._pools[run].now.observation, BUT_NEWEST)
        self._frames = self._axis.put(self._frames, run, jax.tree.map(np.copy, frames))
        return int((~continued & ~snapshot["ended"]).sum())

    def restart(self, run: int, position: int) -> None:
        self._seeds[run] = replace(self._seeds[run], position=position)
        self._pools[run].begin(self._seeds[run])

    def _seen(self, now: Step) -> tuple[Any, ...]:
        """Only what acting reads, since each transfer has a cost."""
        carries, stacks = self._carried is not None, any(leaf.stacked for leaf in self._leaves)
        first = now.first if carries or stacks else None
        return now.observation, now.mask, first, now.reward if carries else None

    def _frames_of(self, observation: Observation, kept: slice) -> tuple[Array | None, ...]:
        pairs = zip(self._leaves, observation, strict=True)
        return tuple(x[:, kept] if leaf.stacked else None for leaf, x in pairs)


def _stacked(
    earlier: Shaped[Array, "envs stack-1 h w"],
    newest: Shaped[Array, "envs h w"],
    first: Bool[Array, " envs"],
) -> Shaped[Array, "envs stack h w"]:
    kept = jnp.where(first[:, None, None, None], 0, earlier)
    return jnp.concatenate([kept, newest[:, None]], 1)


class _Recorder:
    """Steps one run's pool, and keeps what it answers."""

    def __init__(self, pool: Pool, spaces: Spaces, request: Request) -> None:
        self._pool, self._spaces, self._steps = pool, spaces, request.steps
        self._head_start = getattr(pool, "send", None)  # A native pool steps in its own threads.
        shape = request.exploration.shape[:2]
        record = spaces.blank_step(*shape, stored=True)
        figures = np.empty(shape, np.float32), np.empty(shape, bool)
        self.trajectory = Trajectory(spaces.blank_action(*shape), *figures, record)
        self.newest = spaces.stored_step(pool.now)
        if request.cut:
            pool.cut(request.cut)  # type: ignore[attr-defined]
        self._copies = list(zip(record.arrays(), self.newest.arrays(), strict=True))

    def send(self, t: int, acted: Float[np.ndarray, "envs n"]) -> None:
        actions, entropy, greedy, _ = self.trajectory
        actions[t] = acted[:, :-2].reshape(actions.shape[1:])
        entropy[t], greedy[t] = acted[:, -2], acted[:, -1]
        self._actions = self._spaces.actions.to_env(actions[t])
        if self._head_start:
            self._call(self._head_start, t)

    def receive(self, t: int) -> None:
        self._call(self._pool.step, t)
        for recorded, current in self._copies:
            recorded[t] = current
        if fault := self._spaces.fault(self._pool.now):
            raise RunError(f"At step {self._step_count(t + 1):,}, {fault}.")

    def _call(self, method: Callable[[np.ndarray], None], t: int) -> None:
        try:
            method(self._actions)
        except Exception as error:
            error.add_note(f"The environment failed just after step {self._step_count(t):,}.")
            raise

    def _step_count(self, t: int) -> int:
        return self._steps + int((~self.trajectory.steps.first[:t]).sum())
