"""Getting pictures out of each kind of environment."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from functools import partial
from traceback import clear_frames
from typing import Any

import gymnasium as gym
import numpy as np
from jaxtyping import UInt8
from matplotlib import colormaps

from valuerl.arrays import Observation
from valuerl.envs.atari import AtariSource, is_atari, start_games
from valuerl.envs.base import Source
from valuerl.envs.native import SingleEnv
from valuerl.errors import RunError, UsageError
from valuerl.networks.inputs import encode
from valuerl.runtime import default_variables
from valuerl.spaces.described import Spaces
from valuerl.spaces.observations import Leaf

Picture = UInt8[np.ndarray, "height width 3"]

ATARI_FRAMES_PER_SECOND = 60
USUAL_STEPS_PER_SECOND = 15  # For an environment that doesn't say.

GETTING_OPENGL = (
    "MuJoCo draws with OpenGL, which with no display needs MUJOCO_GL=egl and the system's EGL. On "
    "Debian or Ubuntu: apt install libegl1 libopengl0 libgl1-mesa-dri"
)

# Gymnasium names these actions only in its documentation.
ACTION_NAMES = {
    "CartPole": ("left", "right"),
    "CliffWalking": ("up", "right", "down", "left"),
    "FrozenLake": ("left", "down", "right", "up"),
    "LunarLander": ("nothing", "left engine", "main engine", "right engine"),
    "MountainCar": ("left", "nothing", "right"),
    "Taxi": ("south", "north", "east", "west", "pick up", "drop off"),
}


@dataclass(frozen=True)
class Camera:
    env: gym.Env  # The one to play in.
    picture: Callable[[Observation], Picture]  # Of its present state, given as a batch of one.
    steps_per_second: float
    action_names: Sequence[str]  # Empty if they have none.


@contextmanager
def camera_for(source: Source, spaces: Spaces) -> Iterator[Camera]:
    """The environment's own rendering if it has one, or else its image observations."""
    with ExitStack() as stack:
        stack.enter_context(default_variables(**_without_a_screen()))
        env = stack.enter_context(source.opened())
        if isinstance(source, AtariSource):
            yield _atari_camera(env, source.options, stack)
            return
        could_render = "rgb_array" in env.metadata.get("render_modes", ())
        if could_render and env.render_mode != "rgb_array" and not source.instance:
            with suppress(UsageError):  # Raised if what makes it takes no render_mode.
                env = stack.enter_context(source.make(render_mode="rgb_array"))
        if env.render_mode == "rgb_array":
            picture = partial(_render, env, source.name)
        elif spaces.has_images:
            picture = partial(_draw_observation, spaces.leaves)
        else:
            raise UsageError(
                f"There is nothing to show of {source.name}: its observations are not images, and "
                "it doesn't render. It needs 'rgb_array' in metadata['render_modes'], and to be "
                "made with render_mode='rgb_array' or by a function that takes render_mode."
            )
        yield Camera(env, picture, _steps_per_second(env), _action_names(env))


def _without_a_screen() -> dict[str, str]:
    """Or pygame looks for a screen and a sound card, and MuJoCo opens a window to draw in."""
    variables = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
    if sys.platform == "linux" and not os.getenv("DISPLAY"):
        variables["MUJOCO_GL"] = "egl"
    return variables


def _render(env: gym.Env, name: str, observation: Observation) -> Picture:
    try:
        picture: np.ndarray = np.asarray(env.render())
    except (NotImplementedError, gym.error.DependencyNotInstalled) as error:
        raise UsageError(f"{name} can't render: {error!r}") from None
    except Exception as error:
        # Each of OpenGL's layers has its own errors. A user's own method keeps its traceback.
        if not type(env.unwrapped).render.__module__.startswith("gymnasium.envs.mujoco."):
            raise
        with redirect_stderr(None):  # Gymnasium's half-made viewer fails again as it is freed.
            clear_frames(error.__traceback__)
        raise UsageError(f"{name} can't render: {error!r}. {GETTING_OPENGL}") from None
    if picture.shape[2:] != (3,) or picture.dtype.kind not in "iu":
        raise UsageError(
            f"The render method of {name} must return a uint8 array of shape (height, width, 3), "
            f"not {picture.dtype} of shape {picture.shape}."
        )
    return picture.astype(np.uint8, copy=False)


def _draw_observation(leaves: tuple[Leaf, ...], observation: Observation) -> Picture:
    """The newest frame in colour or grey, or a colour for each plane of a grid such as MinAtar."""
    leaf = next(leaf for leaf in leaves if leaf.kind == "image")
    (image,) = encode(leaves, (None,) * len(leaves), observation).images[0]
    planes = image[..., -leaf.shape[leaf.channel_axes[-1]] :] if leaf.channel_axes else image
    count = planes.shape[-1]
    if count == 3:
        rgb = planes
    elif count > 1 and leaf.scale == 1 and np.isin(planes, (0, 1)).all():
        top = count - 1 - planes[..., ::-1].argmax(-1)
        rgb = colormaps["tab10"](top % 10)[..., :3] * planes.any(-1, keepdims=True)
    else:
        rgb = planes[..., -1:].repeat(3, -1)
    return (rgb.clip(0, 1) * 255).round().astype(np.uint8)


def _steps_per_second(env: gym.Env) -> float:
    spec = env.unwrapped.spec
    if spec and is_atari(spec):  # Its metadata says 30, whatever its frame skip.
        return ATARI_FRAMES_PER_SECOND / float(np.mean(spec.kwargs.get("frameskip", 4)))
    return env.metadata.get("render_fps") or USUAL_STEPS_PER_SECOND


def _action_names(env: gym.Env) -> Sequence[str]:
    if env.has_wrapper_attr("get_action_meanings"):
        return env.get_wrapper_attr("get_action_meanings")()
    spec = env.unwrapped.spec
    from_gymnasium = type(env.unwrapped).__module__.startswith("gymnasium.")
    return ACTION_NAMES.get(spec.name, ()) if spec and from_gymnasium else ()


def _atari_camera(env: gym.Env, options: dict[str, Any], stack: ExitStack) -> Camera:
    from ale_py import AtariEnv

    with AtariEnv(options["game"], full_action_space=options["full_action_space"]) as console:
        names = _action_names(console)
        height, width, _ = console.observation_space.shape
    in_colour = {"grayscale": False, "img_height": height, "img_width": width, "stack_num": 1}
    screens = gym.spaces.Box(0, 255, (1, height, width, 3), np.uint8)
    twin = SingleEnv(partial(start_games, options | in_colour), screens, env.action_space)
    twinned = _Twinned(env, stack.enter_context(twin))
    speed = ATARI_FRAMES_PER_SECOND / options["frameskip"]
    return Camera(twinned, lambda _: twinned.screens[0], speed, names)


class _Twinned(gym.Wrapper):
    """ALE's native simulator shows only what the policy sees, so a twin plays along in colour.

    The same seed gives both the same no-ops and the same sticky actions.
    """

    def __init__(self, env: gym.Env, twin: gym.Env) -> None:
        super().__init__(env)
        self._twin = twin

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self.screens, _ = self._twin.reset(seed=seed)
        return self.env.reset(seed=seed)

    def step(self, action: Any) -> Any:
        observation, *outcome = self.env.step(action)
        self.screens, *twins = self._twin.step(action)
        if twins != outcome:
            raise RunError(
                "The game in colour fell out of step with the one that the policy plays."
            )
        return observation, *outcome
