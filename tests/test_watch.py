import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageColor, ImageSequence
from probes import blank_model, train

from valuerl.envs.source import find_source
from valuerl.errors import UsageError
from valuerl.evaluation.api import evaluate
from valuerl.policy import Conditions, Policy
from valuerl.shipping.cameras import camera_for
from valuerl.shipping.charts import charter
from valuerl.shipping.drawing import BAR_COLOURS, PANEL_WIDTH
from valuerl.shipping.videos import FORMATS
from valuerl.shipping.watch import watch


class Counter(gym.Env):
    """Lasts six steps, each worth 1. Its picture is as red as 10 times the steps taken."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012
    observation_space = gym.spaces.Box(0, 6, (1,))
    action_space = gym.spaces.Discrete(3, start=4)
    closed = False

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), 1.0, self.steps == 6, False, {}

    def observe(self):
        return np.float32([self.steps])

    def render(self):
        return np.full((21, 15, 3), (10 * self.steps, 0, 0), np.uint8)

    def close(self):
        self.closed = True


def policy_for(env, family="dqn", **conditions):
    source = find_source(env, conditions.get("simulator"))
    model = blank_model(source.describe(), family, hidden=(8,))
    return Policy(model, Conditions(source.id, **conditions))


def frames_of(path):
    with Image.open(path) as gif:
        return [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]


def seconds_of(path):
    with Image.open(path) as gif:
        return sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif)) / 1000


def test_a_gif_shows_each_state_at_real_speed(tmp_path):
    recording = watch(policy_for(Counter), tmp_path / "a.gif", env=Counter, episodes="2")
    frames = frames_of(recording.path)
    assert (recording.returns, recording.frames, recording.complete) == ([6, 6], 14, True)
    assert [frame[0, 0, 0] for frame in frames] == [0, 10, 20, 30, 40, 50, 60] * 2
    assert seconds_of(recording.path) == pytest.approx(14 / 15, abs=0.01)
    chosen = ImageColor.getrgb(BAR_COLOURS["chosen"])
    assert all((abs(frame - np.array(chosen)) < 8).all(-1).sum() > 1000 for frame in frames)


def test_a_fast_environment_skips_steps_and_keeps_its_speed(tmp_path, monkeypatch):
    monkeypatch.setitem(Counter.metadata, "render_fps", 50)
    recording = watch(policy_for(Counter), tmp_path / "a.gif", env=Counter)
    assert [frame[0, 0, 0] for frame in frames_of(recording.path)] == [0, 20, 40, 60]
    assert seconds_of(recording.path) == pytest.approx(4 * 2 / 50)


def test_an_mp4_holds_every_frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recording = watch(policy_for(Counter), "take: 1.MP4", env=Counter)
    monkeypatch.setenv("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")  # Reading forks too.
    facts, *frames = imageio_ffmpeg.read_frames(str(recording.path.absolute()))
    assert facts["fps"] == 15
    np.testing.assert_allclose([frame[0] for frame in frames], range(0, 70, 10), atol=5)


def test_the_frame_limit_ends_the_video_but_not_the_episodes(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, ".gif", FORMATS[".gif"]._replace(most_frames=3))
    recording = watch(policy_for(Counter), tmp_path / "a.gif", env=Counter, episodes=2)
    assert (recording.returns, recording.frames, recording.complete) == ([6, 6], 3, False)
    assert len(frames_of(recording.path)) == 3


@pytest.mark.parametrize(
    ("name", "family", "simulator"),
    [
        ("LunarLander-v3", "dqn", None),
        ("Pendulum-v1", "sac", None),
        ("Taxi-v4", "discrete-sac", None),
        ("ALE/Seaquest-v5", "dqn", None),
        ("Breakout-MinAtar", "dqn", "gymnax"),
    ],
)
def test_it_shows_the_episodes_that_evaluate_plays(name, family, simulator, tmp_path):
    file = tmp_path / "policy.safetensors"
    policy_for(name, family, simulator=simulator or "gymnasium").save(file)
    variables = dict(os.environ)
    recording = watch(file, seed=3, max_steps=5)
    assert os.environ.get("SDL_VIDEODRIVER") == variables.get("SDL_VIDEODRIVER")
    assert recording.path == tmp_path / "watch.gif"
    assert recording.returns == evaluate(file, episodes=1, seed=3, max_steps=5).returns
    first, *_, last = (frame[:, :-PANEL_WIDTH] for frame in frames_of(recording.path))
    assert (first != last).any()
    assert (first[..., 0] != first[..., 2]).any(), "The game is in colour."


def test_atari_in_colour_stays_in_step_under_sticky_actions():
    # Unscaled and unpooled, so that the policy's frame is the colour one made grey.
    options = {"img_height": 210, "img_width": 160, "maxpool": False}
    source = find_source("ALE/Seaquest-v5", kwargs=options, sticky_actions=0.5)
    with camera_for(source, source.describe()) as camera:
        assert (camera.action_names[:2], camera.steps_per_second) == (["NOOP", "FIRE"], 15)
        camera.env.reset(seed=7)
        for action in np.random.default_rng(0).integers(18, size=300).tolist():
            stack, *_ = camera.env.step(action)
            grey = Image.fromarray(camera.picture(())).convert("L")
            assert abs(np.asarray(grey, int) - stack[-1]).max() <= 1


@pytest.mark.parametrize(
    ("shape", "newest", "colour"),
    [
        ((8, 8, 3), np.s_[..., 1], [0, 255, 0]),
        ((2, 3, 8, 8), np.s_[1, 2], [0, 0, 255]),
        ((4, 8, 8), np.s_[3], [255, 255, 255]),
    ],
)
def test_an_image_observation_stands_in_for_a_rendering(shape, newest, colour, tmp_path):
    class Screen(Counter):
        metadata = {}  # noqa: RUF012
        observation_space = gym.spaces.Box(0, 255, shape, np.uint8)

        def observe(self):
            image = np.zeros(shape, np.uint8)
            image[newest] = 255
            return image

    recording = watch(policy_for(Screen), tmp_path / "a.gif", env=Screen, max_steps=1)
    assert frames_of(recording.path)[0][9, 9].tolist() == colour


def test_an_instance_that_renders_is_used_and_left_open(tmp_path):
    env = Counter("rgb_array")
    assert watch(policy_for(Counter), tmp_path / "a.gif", env=env).frames == 7
    assert (env.steps, env.closed) == (6, False)


@pytest.mark.parametrize("env", [Counter(), lambda: Counter(), lambda **ignored: Counter()])
def test_an_environment_that_cannot_render_is_explained(env, tmp_path):
    with pytest.raises(UsageError, match="render_mode='rgb_array'"):
        watch(policy_for(Counter), tmp_path / "a.gif", env=env)
    assert not list(tmp_path.iterdir())


def doubled_counter(render_mode=None):
    return gym.wrappers.TransformReward(Counter(render_mode), lambda reward: 2 * reward)


def test_an_id_whose_entry_point_applies_a_lambda_wrapper_is_filmed(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Doubled-v0", doubled_counter)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    recording = watch(policy_for(spec.id), "a.gif")
    assert [frame[0, 0, 0] for frame in frames_of(recording.path)] == list(range(0, 70, 10))


def test_the_wrappers_and_env_kwargs_of_the_run_are_filmed():
    limit = [{"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 3}}]
    run = train("CartPole-v1", algo="dqn", wrappers=limit, env_kwargs={"sutton_barto_reward": True})
    assert watch(run.path).returns == [0]  # With this reward, only a fall counts.
    assert watch(run.path, wrappers=[]).returns == [-1]


def watch_hopper_with_no_display(**variables):
    policy_for("Hopper-v5", "sac").save(Path("policy.safetensors"))
    unset = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM")
    variables |= {name: value for name, value in os.environ.items() if name not in unset}
    words = [sys.executable, "-m", "valuerl", "watch", "policy.safetensors", "--max-steps=10"]
    return subprocess.run(words, env=variables, capture_output=True, text=True, timeout=120)


def test_mujoco_is_filmed_with_no_display():
    done = watch_hopper_with_no_display()
    assert done.returncode == 0 and len(done.stderr.splitlines()) == 1, done.stderr
    first, *_, last = (frame[:, :-PANEL_WIDTH] for frame in frames_of("watch.gif"))
    assert first.std() > 20 and (first != last).any()


@pytest.mark.parametrize(
    "variables", [{"MUJOCO_GL": "glfw"}, {"__EGL_VENDOR_LIBRARY_FILENAMES": "absent.json"}]
)
def test_mujoco_without_opengl_says_what_to_install(variables):
    done = watch_hopper_with_no_display(**variables)
    assert done.returncode == 2 and "apt install libegl1" in done.stderr
    assert "Traceback" not in done.stderr and not Path("watch.gif").exists()


def test_a_failure_leaves_the_older_video(tmp_path, monkeypatch):
    path = tmp_path / "a.gif"
    path.write_text("older")
    monkeypatch.setattr(Counter, "render", lambda self: None)
    with pytest.raises(UsageError, match="must return a uint8 array"):
        watch(policy_for(Counter), path, env=Counter)
    assert {file: file.read_text() for file in tmp_path.iterdir()} == {path: "older"}


def test_a_module_inside_the_run_is_not_imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.json").touch()
    policy = policy_for(Counter)
    conditions = replace(policy.conditions, env="planted:Counter-v0")
    Policy(policy.model, conditions).save(tmp_path / "policy.safetensors")
    (tmp_path / "planted.py").write_text("raise SystemExit")
    with pytest.raises(UsageError, match="If you trust it"):
        watch(tmp_path / "policy.safetensors")


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("a.avi", {}, "end in .gif or .mp4"),
        ("absent/a.gif", {}, "no folder"),
        ("a.gif", {"episodes": "0"}, "Bad episodes"),
        ("a.gif", {"seed": "-1"}, "Bad seed"),
        ("a.gif", {"max_steps": "many"}, "Bad max_steps"),
    ],
)
def test_bad_options_are_refused_before_the_environment_is_needed(out, options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        watch(policy_for(Counter), tmp_path / out, **options)


def test_bars_mark_the_chosen_and_the_illegal_actions():
    policy = policy_for("Taxi-v4")
    now = policy.spaces.blank_step(1)
    now.mask[:] = [1, 0, 1, 0, 0, 1]
    bars = charter(policy, "abcdef")(now, np.array([2])).bars
    states = ["legal", "illegal", "chosen", "illegal", "illegal", "legal"]
    assert [(bar.label, bar.state) for bar in bars] == list(zip("abcdef", states, strict=True))
    q, legal = policy.q_values(0)[[0, 2, 5]], [bars[0], bars[2], bars[5]]
    assert [float(bar.value) for bar in legal] == pytest.approx(q, abs=1e-3)
    assert np.argsort([bar.end for bar in legal]).tolist() == np.argsort(q).tolist()


def test_of_thousands_of_actions_the_best_and_the_chosen_are_shown(monkeypatch):
    monkeypatch.setattr(Counter, "action_space", gym.spaces.MultiDiscrete([64, 64]))
    policy = policy_for(Counter)
    order = np.argsort(policy.q_values([0.0]), axis=None)
    worst, *best = policy.spaces.actions.env_actions[[order[0], *order[-17:]]].tolist()
    chart = charter(policy, ())(policy.spaces.blank_step(1), np.array([worst]))
    assert chart.title == "Q-values, best 18 of 4,096"
    states = {str(worst): "chosen"} | {str(action): "legal" for action in best}
    assert {bar.label: bar.state for bar in chart.bars} == states
