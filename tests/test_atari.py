import jax
import numpy as np
import pytest
from probes import log, train, trainer_for

import valuerl
from valuerl.runs.plan import plan_new

SHORT = {"max_num_frames_per_episode": 120}


def test_mutual_ddqn_trains_resumes_and_acts_on_a_real_game():
    small = {"steps": 64, "warmup_steps": 32, "batch_size": 4, "num_envs": 2, "eval_every": 64}
    small |= {"eval_episodes": 1, "final_episodes": 1}
    run = train("ALE/Seaquest-v5", preset="mutual-paper", env_kwargs=SHORT, **small)
    assert "sticky actions 0," in run.result["final"]["protocol"]
    assert run.updates >= 8 and log(run, "evaluations")[0]["member"] in "01"
    with valuerl.make_env("ALE/Seaquest-v5") as env:
        observation, _ = env.reset(seed=0)
        assert env.step(run.policy.act(observation))[0].shape == (4, 84, 84)
        with pytest.raises(ValueError, match="not in Discrete"):
            env.step(18)
    assert "count as truncated" in valuerl.resume(run, 120, progress=False).result["notes"][0]


def test_each_sampled_stack_is_the_one_the_actor_saw():
    settings = {"env_kwargs": SHORT, "num_envs": 2, "replay_size": 64, "round_steps": 16}
    with trainer_for("ALE/AirRaid-v5", algo="dqn", warmup_steps=600, batch_size=1, **settings) as t:
        pool, seen = t.collector._pool, set()
        step = pool.step

        def recording(actions):
            before = pool.now.observation[0].copy()
            step(actions)
            pairs = zip(before, pool.now.observation[0], pool.now.first, strict=True)
            seen.update((a.tobytes(), b.tobytes()) for a, b, first in pairs if not first)

        pool.step = recording
        assert sum(len(t.round()) for _ in range(7)) >= 2
        t.settle()
    slots, _ = t.replay.sampler.draw(np.arange(64, dtype=np.uint32), 1.0)
    batch = jax.device_get(jax.jit(t.ring.gather)(t.replay, slots))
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
    run = train(
        "ALE/Seaquest-v5", env_kwargs={"obs_type": "ram", **SHORT}, num_envs=1, eval_every=0
    )
    assert run.policy.q_values(np.zeros(128, np.uint8)).shape == (18,)
    assert run.settings["sticky_actions"] == 0.25
