"""Filming a policy as it plays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from valuerl.envs.serial import SerialPool
from valuerl.envs.source import EnvLike
from valuerl.evaluation.api import player_for
from valuerl.evaluation.baselines import Baseline, is_baseline
from valuerl.evaluation.playing import Acting, Evaluator
from valuerl.policy import Policy, opened
from valuerl.seeds import Stream
from valuerl.settings.schema import Seed, Size, validate
from valuerl.shipping.cameras import Camera, camera_for
from valuerl.shipping.charts import charter
from valuerl.shipping.destination import destination
from valuerl.shipping.drawing import draw_frame
from valuerl.shipping.videos import FORMATS, AddFrame
from valuerl.storage.files import replacing
from valuerl.storage.folder import PathLike


@dataclass(frozen=True)
class Recording:
    path: Path
    returns: list[float]  # Of whole episodes, even if the video is not `complete`.
    frames: int
    complete: bool  # False if the video ends early, at its format's frame limit.


class _Options(BaseModel):
    episodes: Annotated[Size, Field(le=1000)]
    seed: Seed
    max_steps: Size | None


def watch(
    policy: Policy | PathLike | Callable[..., Any],
    out: PathLike | None = None,
    *,
    env: EnvLike | None = None,
    episodes: int = 1,
    seed: int = 0,
    max_steps: int | None = None,
    wrappers: Sequence[Any] | None = None,
) -> Recording:
    """Write a GIF or an MP4 of a policy or a baseline playing, by default watch.gif in its run.

    The episodes start as those of `evaluate` do with the same seed, and get the same wrappers.
    """
    options = validate(_Options, {"episodes": episodes, "seed": seed, "max_steps": max_steps})
    policy = policy if is_baseline(policy) else opened(policy)  # type: ignore[arg-type]
    if out is None:
        out = (getattr(policy, "file", None) or Path()).parent / "watch.gif"
    path = destination(out, FORMATS)
    video_format = FORMATS[path.suffix.lower()]
    policy, source = player_for(policy, env, None, wrappers, options.max_steps)
    acting: Acting = "random" if isinstance(policy, Baseline) else "greedy"
    with camera_for(source, policy.spaces) as camera, replacing(path) as partial:
        if isinstance(policy, Baseline):
            camera = replace(camera, env=policy.steered(lambda env=camera.env: env)())
        stride = ceil(camera.steps_per_second / video_format.most_per_second)
        with video_format.open(partial, camera.steps_per_second / stride) as add_frame:
            pool = _FilmedPool(camera, policy, add_frame, stride, video_format.most_frames)
            played = Evaluator(pool, source.protocol).play(
                policy, options.episodes, options.seed, Stream.USER_EVALUATION, acting
            )
    return Recording(path, [episode.score for episode in played], pool.frames, pool.complete)


class _FilmedPool(SerialPool):
    """Draws every `stride`-th state with the action taken in it, and each episode's last state."""

    def __init__(
        self, camera: Camera, policy: Policy, add_frame: AddFrame, stride: int, most_frames: int
    ) -> None:
        super().__init__(lambda: camera.env, range(1), policy.spaces)
        self.frames, self.complete = 0, True
        self._camera, self._add_frame = camera, add_frame
        self._stride, self._most_frames = stride, most_frames
        self._chart_of = charter(policy, camera.action_names, camera.env)
        self._has_memory = policy.has_memory
        self._episode, self._playing = 0, False

    def step(self, actions: np.ndarray, active: Sequence[int] | None = None) -> None:
        if not self._playing:  # This step resets the environment.
            self._episode, self._playing = self._episode + 1, True
            self._steps, self._score = 0, 0.0
            return super().step(actions, active)
        is_shown = self._steps % self._stride == 0
        if self.complete and (is_shown or self._has_memory):
            self._chart = self._chart_of(self.now, actions)
        if self.complete and is_shown:
            self._shoot()
        super().step(actions, active)
        self._steps, self._score = self._steps + 1, self._score + self.now.reward[0]

    def cut(self, slots: Sequence[int]) -> None:
        self._shoot()
        self._playing = False
        super().cut(slots)

    def _shoot(self) -> None:
        self.complete = self.frames < self._most_frames
        if self.complete:
            status = f"episode {self._episode}   step {self._steps}   return {self._score:,.1f}"
            frame = draw_frame(self._camera.picture(self.now.observation), status, self._chart)
            if self.frames == 0:
                self._size = frame.size
            self._add_frame(frame.resize(self._size))  # An environment's pictures may vary in size.
            self.frames += 1
