import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from probes import log, one_round, train, trainee_for, transitions

import valuerl
from valuerl.envs.source import find_source
from valuerl.runs.plan import plan_new

SHORT = {"max_num_frames_per_episode": 120}


def test_mutual_ddqn_trains_resumes_and_acts_on_a_real_game():
    small = {"steps": 64, "warmup_steps": 32, "batch_size": 4, "num_envs": 2, "eval_every": 64}
    small |= {"eval_episodes": 1, "final_episodes": 1}
    run = train("ALE/Seaquest-v5", preset="mutual-paper", env_kwargs=SHORT, **small)
    assert "sticky actions 0," in run.result["final"]["protocol"]
    assert run.updates >= 8 and log(run, "evaluations")[0]["member"] in ("0", "1")
    with valuerl.make_env("ALE/Seaquest-v5") as env:
        observation, _ = env.reset(seed=0)
        assert env.step(run.policy.act(observation))[0].shape == (4, 84, 84)
        with pytest.raises(ValueError, match="not in Discrete"):
            env.step(18)
    assert "count as truncated" in valuerl.resume(run, 120, progress=False).result["notes"][0]


def test_each_sampled_stack_is_the_one_the_actor_saw():
    settings = {"env_kwargs": SHORT, "num_envs": 2, "replay_size": 64, "round_steps": 16}
    with trainee_for("ALE/AirRaid-v5", algo="dqn", warmup_steps=600, batch_size=1, **settings) as t:
        pool, seen = t.trainer.collector._pools[0], set()
        step = pool.step

        def recording(actions):
            before = pool.now.observation[0].copy()
            step(actions)
            pairs = zip(before, pool.now.observation[0], pool.now.first, strict=True)
            seen.update((a.tobytes(), b.tobytes()) for a, b, first in pairs if not first)

        pool.step = recording
        assert sum(len(one_round(t)) for _ in range(7)) >= 2
    slots, _ = t.trainer.state.replay.sampler.draw(np.arange(64, dtype=np.uint32), 1.0)
    batch = jax.device_get(
        jax.jit(transitions, static_argnums=0)(t.ring, t.trainer.state.replay, slots)
    )
    pairs = zip(batch.observation[0], batch.next_observation[0], strict=True)
    assert {(a.tobytes(), b.tobytes()) for a, b in pairs} <= seen
    assert not batch.observation[0][:, 0].any((1, 2)).all()


def test_standard_protocol_and_the_size_of_a_million_steps():
    plan = plan_new("ALE/Enduro-v5", {"steps": 5_000_000})
    assert "sticky actions 0.25" in plan.record.protocol
    assert 7.0e9 < plan.replay_bytes < 7.1e9
    with pytest.raises(valuerl.UsageError, match=r"needs 7,0\d\d\.\d GB.*Lower replay_size"):
        valuerl.train("ALE/Enduro-v5", steps=10**9, replay_size=10**9)
    with pytest.raises(valuerl.UsageError, match="episodic_life"):
        valuerl.train("ALE/Enduro-v5", env_kwargs={"episodic_life": True})


def test_ram_observations():
    small = {"algo": "dqn", "steps": 128, "num_envs": 1, "eval_every": 0, "eval_episodes": 1}
    run = train("ALE/Seaquest-v5", env_kwargs={"obs_type": "ram", **SHORT}, **small)
    assert run.policy.q_values(np.zeros(128, np.uint8)).shape == (18,)
    assert run.settings["sticky_actions"] == 0.25


def test_ram_episodes_differ_without_sticky_actions():
    def starts(**kwargs):
        with valuerl.make_env("ALE/Pong-v5", sticky_actions=0, obs_type="ram", **kwargs) as env:
            return [env.reset(seed=seed)[0].tobytes() for seed in (0, 1, 2, 0)]

    first, *others, again = starts()
    assert first == again and len({first, *others}) == 3
    assert len(set(starts(noop_max=0))) == 1


@pytest.fixture
def register(monkeypatch):
    def add(limit=None, **kwargs):
        kwargs = {"game": "pong", **kwargs}
        spec = EnvSpec("Mine-v0", "ale_py.env:AtariEnv", max_episode_steps=limit, kwargs=kwargs)
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return spec.id

    return add


def test_a_registered_ids_options_are_honoured(register):
    source = find_source(register(frameskip=1, full_action_space=True, obs_type="grayscale"))
    assert source.options["frameskip"] == 1 and source.make().action_space.n == 18
    assert "sticky actions 0.25, whole games, 1 frames a step" in source.protocol
    with valuerl.make_env(register(obs_type="ram", mode=1, difficulty=1, frameskip=2)) as env:
        observation, _ = env.reset(seed=0)
        frames = [env.step(0)[4]["episode_frame_number"] for _ in range(2)]
        assert observation.shape == (128,) and frames[1] - frames[0] == 2
        assert env.unwrapped.spec.kwargs.items() >= {"mode": 1, "difficulty": 1}.items()
    assert "4 frames a step" in find_source("PongNoFrameskip-v4").protocol


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"mode": 1}, "has no mode"),
        ({"difficulty": 1}, "has no difficulty"),
        ({"obs_type": "rgb"}, "obs_type may be 'grayscale' or 'ram'"),
        ({"frameskip": (2, 5)}, "frameskip must be like 4"),
        ({"frameskip": 0}, "frameskip must be like 4"),
        ({"limit": 100}, "registered with max_episode_steps"),
    ],
)
def test_what_the_native_simulator_lacks_is_refused_by_name(register, kwargs, message):
    with pytest.raises(valuerl.UsageError, match=message):
        find_source(register(**kwargs))
