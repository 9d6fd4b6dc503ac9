from dataclasses import replace
from functools import partial
from itertools import product

import gymnasium as gym
import jax
import numpy as np
import own_parts
import pytest
from gymnasium import spaces
from hidden import Cue
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import TINY, Beacon, outcome, train, trainee_for
from pytest import approx
from test_replay import BITS, add, draw, ring_of, rows_of

import valuerl
from valuerl.agents import memory
from valuerl.networks.recurrence import GRU
from valuerl.policy import Policy
from valuerl.replay.ring import Rows
from valuerl.replay.samplers import Uniform
from valuerl.replay.windows import Window
from valuerl.runs.plan import plan_new
from valuerl.seeds import Stream, episode_seed
from valuerl.training.collection import request

BOTH = pytest.mark.parametrize("kind", [3, "gru"])


def small(kind):
    return {"memory": kind} | ({"memory_size": 8, "memory_span": 6} if kind == "gru" else {})


class Wander(gym.Env):
    """Episodes of 1 to 5 steps, in which everything is random. Some rewards lie beyond ±1."""

    observation_space = spaces.Dict(
        x=spaces.Box(-1, 1, (2,)),
        kind=spaces.Discrete(3, start=4),
        view=spaces.Box(0, 255, (5, 5, 1), np.uint8),
    )

    def __init__(self, action_space=None):
        self.action_space = action_space or spaces.MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 6)
        return self.look(), {}

    def look(self):
        rng = self.np_random
        view = rng.integers(256, size=(5, 5, 1), dtype=np.uint8)
        return {"x": np.float32(rng.uniform(-1, 1, 2)), "kind": rng.integers(4, 7), "view": view}

    def step(self, action):
        self.left -= 1
        ends, is_cut = self.left == 0, self.np_random.random() < 0.5
        return self.look(), self.np_random.normal(), ends and not is_cut, ends and is_cut, {}


def recalled_numbers(history, count):
    """For each state, the numbers of the rows in its history, back to its episode's first."""
    time = history.follows.shape[1]
    places = np.arange(count) * time + time - 1 if history.places is None else history.places
    for run, t in zip(*np.divmod(places, time), strict=True):
        start = max([0, *np.flatnonzero(history.follows[run, : t + 1] == 0)])
        frames = history.observation[0][run, start : t + 1, -1, 0, 0]
        assert (frames == history.action[run, start : t + 1]).all()
        assert (frames == history.reward[run, start : t + 1]).all()
        yield frames.astype(int).tolist()


@partial(jax.jit, static_argnums=(0, 3))
def histories(ring, replay, firsts, run):
    slots = ring.shift(firsts[:, None], np.arange(run)[None]).ravel()
    batch = Window.of(ring, replay, slots, 2, run).transitions(None)
    return batch.observation[-1], batch.next_observation[-1]


@pytest.mark.parametrize(("stack", "envs", "run"), [(1, 1, 1), (2, 3, 1), (2, 2, 3)])
@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_histories_equal_a_naive_lists(stack, envs, run, data):
    recall, chunk, kept = 4, 3, 7
    ring = ring_of(stack, kept * envs, envs, 0.5, Uniform, recall, run > 1)
    row = st.lists(st.sampled_from([0, 0, 0, 0, 0, 1, 2]), min_size=envs, max_size=envs)
    rows = rows_of(ring, data.draw(st.lists(row, min_size=36, max_size=36)))
    replay, episodes = jax.jit(type(ring).empty, static_argnums=0)(ring), {}
    for t, env in np.ndindex(rows.first.shape):
        earlier = [] if rows.first[t, env] else episodes[t - 1, env]
        episodes[t, env] = [*earlier, int(rows.action[t, env])]
    for time in range(chunk, 37, chunk):
        replay = add(ring, replay, jax.tree.map(lambda x, t=time: x[t - chunk : t], rows))
        firsts = np.resize(np.unique(draw(replay.sampler, BITS)[0]), 24)
        found = jax.device_get(histories(ring, replay, firsts, run))
        for i, pair in enumerate(zip(*(recalled_numbers(x, 24 * run) for x in found), strict=True)):
            (row, env), ahead = divmod(firsts[i // run], envs), i % run
            t = time - 1 - (time - 1 - row) % ring.length + ahead
            if t >= time or rows.first[t, env]:
                continue  # No transition ends here, and it has no weight.
            steps = 1 + (t + 1 < time and not rows.first[t + 1, env])
            lengths = (recall + ahead, recall + ahead + steps) if run > 1 else (recall, recall)
            assert pair[0] == episodes[t - 1, env][-lengths[0] :]
            assert pair[1] == episodes[t - 1 + steps, env][-lengths[1] :]


def check_carried_against_stored(env, **chosen):
    with trainee_for(env, round_steps=4, **chosen) as one:
        rng, ring, replay = np.random.default_rng(0), one.ring, one.trainer.state.replay
        model = jax.tree.map(lambda x: x + np.float32(rng.uniform(0, 0.2, x.shape)), one.model)
        collector, carried = one.trainer.collector, []
        for number in range(16):  # Rounds of one step.
            (steps,) = collector.collect({0: request(one.algorithm, model, number, 0)}).values()
            replay = add(
                ring, replay, Rows.of(steps.action, steps.steps, one.settings.clip_rewards)
            )
            carried.append((collector.snapshot(0), steps.steps.first[0]))

    def features(model, observation):
        return model.critics[0].features(model.inputs(observation))

    stored = jax.jit(lambda slots: features(model, ring.state(replay.rows, slots)[0]))
    acting = jax.jit(lambda state: features(*memory.recalled(model, state)))
    for t, (snapshot, resets) in enumerate(carried[1:]):
        (state,) = (x for name, x in snapshot.items() if name.startswith("carried"))
        wanted = np.asarray(stored(ring.slots(np.array([t]))[0]))[~resets]
        assert np.asarray(acting(state))[~resets] == approx(wanted, abs=1e-5)


@BOTH
def test_the_carried_state_equals_the_one_from_the_stored_episode(kind):
    check_carried_against_stored(Wander, clip_rewards=True, **small(kind))


@BOTH
def test_and_so_it_does_in_a_compiled_environment(kind):
    pytest.importorskip("gymnax")
    check_carried_against_stored("jax_probes:Loop", simulator="gymnax", **small(kind))


@pytest.mark.parametrize(
    ("env", "kind", "more"),
    [
        (Wander, "gru", {}),
        (Wander, 2, {"algo": "ddqn"}),
        ("CartPole-v1", "gru", {"algo": "mutual-ddqn", "prioritized": True, "n_step": 2}),
        ("Pendulum-v1", "gru", {"algo": "td3", "eval_max_steps": 20}),
    ],
)
def test_a_run_with_memory_resumes_bit_for_bit(env, kind, more):
    chosen = small(kind) | {"replay_size": 200, "steps": 400, "eval_every": 200} | more
    whole = train(env, **chosen)
    with pytest.raises(ZeroDivisionError):
        train(env, **chosen, out="run", callback=lambda _: 1 / 0)
    assert outcome(valuerl.resume("run", env=env, progress=False)) == outcome(whole)


# Other tests train auto with both kinds, and pqn with a GRU.
@pytest.mark.parametrize(
    ("algo", "kind"), [*product(["rainbow", "iqn", "discrete-sac"], [3, "gru"]), ("pqn", 3)]
)
def test_each_algorithm_can_act_and_learn_with_memory(algo, kind, monkeypatch):
    monkeypatch.setattr("valuerl.runs.rehearsal.TRUSTED", ())  # So that it is traced.
    assert plan_new(Beacon, {"algo": algo, **small(kind)}).record.settings.memory == kind


@pytest.mark.parametrize("algo", ["auto", "sac", "tqc"])
def test_each_box_algorithm_can_too(algo, monkeypatch):
    monkeypatch.setattr("valuerl.runs.rehearsal.TRUSTED", ())
    env = partial(Wander, spaces.Box(-1, 1, (2,)))
    assert plan_new(env, {"algo": algo, **small("gru")}).record.settings.memory == "gru"


@pytest.mark.parametrize(("kind", "algo"), [(6, "auto"), ("gru", "dqn"), ("gru", "pqn")])
def test_a_cue_is_acted_on_after_it_has_gone(kind, algo):
    (env := Cue(5)).reset(seed=0)
    assert not any(env.step(0)[0][0] for _ in range(5))
    chosen = small(kind) | {"hidden": 32, "steps": 12_000, "learning_rate": 5e-3, "eval_every": 0}
    if algo == "pqn":
        chosen |= {"num_envs": 8, "round_steps": 128, "batch_size": 64}
    run = train(partial(Cue, 5), chosen, algo=algo, final_episodes=100)
    assert run.score == 1


def policy_for(env, **chosen):
    plan, rng = plan_new(env, TINY | chosen), np.random.default_rng(0)
    model = plan.algorithm.create_model(rng)
    model = jax.tree.map(lambda x: x + rng.uniform(0, 0.1, x.shape).astype(x.dtype), model)
    return Policy(model, replace(plan.conditions, eval_max_steps=20))


def played(act, env, seed):
    (observation, _), reward, total = env.reset(seed=seed), 0, 0
    for _ in range(20):
        observation, reward, *_ = env.step(act(observation, reward))
        total += reward
    return total


@BOTH
def test_evaluation_watch_python_and_onnx_play_the_same_episodes(kind):
    policy, env = policy_for("Pendulum-v1", **small(kind)), gym.make("Pendulum-v1")
    seeds = [episode_seed(0, Stream.USER_EVALUATION, 0, k) for k in range(18)]
    wanted = [played(policy.start().act, env, seed) for seed in seeds]
    # Two of the slots play a second episode, and must have forgotten the first.
    assert valuerl.evaluate(policy, episodes=18, max_steps=20).returns == approx(wanted, rel=1e-5)
    assert valuerl.watch(policy, "a.gif", episodes=2, max_steps=20).returns == approx(wanted[:2])

    session = pytest.importorskip("onnxruntime").InferenceSession(valuerl.export(policy, "a.onnx"))
    state = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)

    def act(observation, reward):
        nonlocal state
        feed = {"observation": [observation], "state": state, "reward": np.float32([reward])}
        action, state = session.run(["action", "next_state"], feed)
        return action[0]

    assert played(act, env, seeds[0]) == approx(wanted[0], rel=1e-5)


@pytest.mark.parametrize("kind", [1, 3, "gru"])
def test_images_and_categories_export_with_memory(kind):
    pytest.importorskip("jax2onnx")
    assert valuerl.export(policy_for(Wander, **small(kind)), "policy.onnx").stat().st_size


@BOTH
def test_a_users_encoder_reads_each_step(kind):
    pytest.importorskip("equinox")
    chosen = small(kind) | ({"memory_span": 16} if kind == "gru" else {})
    check_carried_against_stored("CartPole-v1", network=own_parts.equinox_encoder, **chosen)


def test_a_window_holds_its_steps_and_no_older_one():
    policy, rng = policy_for("CartPole-v1", memory=3), np.random.default_rng(0)

    def values(observations, rewards=(0, 0, 0, 0), actions=(0, 0, 0, 0)):
        episode = policy.start()
        for observation, reward, action in zip(observations, rewards, actions, strict=True):
            episode.act(observation, reward)
            episode.took(action)
        return episode.q_values().tolist()

    seen = rng.normal(size=(4, 4))
    assert values(seen * [[2], [1], [1], [1]], rewards=(9, 0, 0, 0)) == values(seen)
    assert values(seen * [[1], [2], [1], [1]]) != values(seen)
    assert values(seen, rewards=(0, 1, 0, 0)) != values(seen)
    assert values(seen, actions=(1, 0, 0, 0)) != values(seen)


def test_every_policy_starts_episodes_and_one_with_memory_must():
    observation, plain = np.float32([0.1, 0, 0.2, 0]), policy_for("CartPole-v1")
    assert (episode := plain.start()).act(observation, reward=0) == plain.act(observation)
    assert (episode.q_values() == plain.q_values(observation)).all()

    policy_for("CartPole-v1", memory="gru").save("policy")
    policy = valuerl.load("policy")
    for method in (policy.act, policy.q_values):
        with pytest.raises(valuerl.UsageError, match=r"(?s)policy.start\(\).*episode.act\("):
            method(observation)
    with pytest.raises(valuerl.UsageError, match="no observation yet"):
        policy.start().q_values()
    (lone := policy.start()).act(observation)
    (batch := policy.start()).act([observation, -observation], [0, 0])
    assert batch.q_values()[0] == approx(lone.q_values(), abs=1e-5)
    for call, message in [
        (lambda: batch.act(observation), "episodes are 2"),
        (lambda: lone.act(observation, np.nan), "one finite number"),
        (lambda: lone.act(observation, "much"), "Bad reward"),
        (lambda: lone.took(2), "outside its space"),
    ]:
        with pytest.raises(valuerl.UsageError, match=message):
            call()


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"memory": "lstm"}, "gru, or a number of steps up to 256"),
        ({"memory": True}, "gru, or a number"),
        ({"memory": 257}, "up to 256"),
        ({"memory": 4, "memory_size": 8}, "only with memory gru"),
        ({"memory": "GRU", "algo": "mutual-ddqn", "acting": "turns"}, "act by their mean"),
    ],
)
def test_bad_memory_settings_are_refused(chosen, message):
    with pytest.raises(valuerl.UsageError, match=message):
        plan_new("CartPole-v1", chosen)


def test_the_replay_still_stores_each_observation_once():
    plain, *others = (plan_new("CartPole-v1", {"memory": x}).replay_bytes for x in (0, 64, "gru"))
    assert others == approx([plain] * 2, rel=0.01)


def test_the_grus_gradient_is_that_of_its_steps():
    rng = np.random.default_rng(0)
    gru, x = GRU.create(rng, 3, 4), np.float32(rng.normal(size=(2, 6, 3)))
    follows, weights = np.float32(rng.random((2, 6)) > 0.2), rng.normal(size=(12, 4))

    def stepwise(gru, x):
        states = [jax.numpy.zeros((2, 4))]
        for t in range(6):
            states.append(gru.step(states[-1] * follows[:, t, None], x[:, t]))
        return (jax.numpy.stack(states[1:], 1).reshape(12, 4) * weights).sum()

    def whole(gru, x):
        return (gru(x.reshape(12, 3), follows, np.arange(12)) * weights).sum()

    found = (jax.jit(jax.value_and_grad(f, (0, 1)))(gru, x) for f in (whole, stepwise))
    for ours, wanted in zip(*map(jax.tree.leaves, found), strict=True):
        assert np.asarray(ours) == approx(np.asarray(wanted), abs=1e-5)
