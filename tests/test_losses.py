"""Each agent's loss on one transition, with networks that are tables."""

import math
from dataclasses import replace

import jax
import numpy as np
import pytest
from gymnasium import spaces
from probes import Bandit, Table
from pytest import approx

from valuerl.networks.layers import Linear
from valuerl.networks.network import Network
from valuerl.replay.ring import Batch
from valuerl.runs.plan import plan_new

ONE, NO_NOISE = np.ones(1, np.float32), np.zeros(0, np.float32)
# From state 0, action 0 pays 1 and leads to state 1, with a discount of 0.9.
BATCH = Batch((np.array([0]),), None, np.array([0]), ONE, 0.9 * ONE, (np.array([1]),), None)


def table(*rows):
    weight = np.array(rows, np.float32)
    return Network((), (), (), Linear(weight, np.zeros_like(weight[:1])))


ONLINE, TARGET = table([1, 2], [5, 3]), table([0, 0.5], [2, 4])
PEER, PEER_TARGET = table([0, 0], [0, 7]), table([0, 0], [6, 10])


def setup(algo, critics, env=lambda: Table([[(0, 0)] * 2] * 2), actor=None, **settings):
    agent = plan_new(env, {"algo": algo, "hidden": (), **settings}).agent
    state = agent.init(np.random.default_rng(0))
    return agent, state._replace(model=replace(state.model, critics=critics, actor=actor))


def loss(algo, critics=(ONLINE,), targets=(TARGET,), batch=BATCH, **settings):
    agent, state = setup(algo, critics, **settings)
    return float(jax.jit(agent.loss)(state.model, targets, batch, ONE, NO_NOISE).loss)


def gradients(algo, critics, targets, **settings):
    agent, state = setup(algo, critics, **settings)
    of = jax.grad(lambda *networks: agent.loss(*networks, BATCH, ONE, NO_NOISE).loss, (0, 1))
    return jax.jit(of)(state.model, targets)


SOFT = math.log(math.exp(2) + math.exp(4))


@pytest.mark.parametrize(
    ("algo", "settings", "expected"),
    [
        ("dqn", {}, 3.6**2),
        ("dqn", {"loss": "half-squared"}, 3.6**2 / 2),
        ("dqn", {"loss": "huber"}, 3.1),
        ("ddqn", {}, 1.8**2),
        ("softq", {"alpha": 1}, (0.9 * SOFT) ** 2),
        ("softq", {"alpha": 1, "temperature_final": 50}, (0.9 * SOFT) ** 2),
        ("softq", {"alpha": 1e-6}, 3.6**2),
        ("munchausen", {"alpha": 1}, (0.9 * SOFT - 0.9 * math.log(1 + math.exp(0.5))) ** 2),
    ],
)
def test_hand_worked_loss(algo, settings, expected):
    assert loss(algo, **settings) == approx(expected, rel=1e-5)


@pytest.mark.parametrize("algo", ["dqn", "ddqn", "softq", "discrete-sac"])
def test_target_ignores_an_illegal_action(algo):
    batch = BATCH._replace(reward=0 * ONE, next_mask=np.array([[True, False]]))
    networks = table([0, 0], [1, 100])
    actor = networks if algo == "discrete-sac" else None
    assert loss(algo, (networks,), (networks,), batch, actor=actor) == approx(0.9**2)


@pytest.mark.parametrize("algo", ["dqn", "ddqn", "softq", "munchausen", "discrete-sac"])
def test_no_gradient_flows_through_the_target(algo):
    actor = PEER if algo == "discrete-sac" else None
    model, targets = gradients(algo, (ONLINE,), (TARGET,), actor=actor)
    assert not any(x.any() for x in jax.tree.leaves(targets))
    assert np.argwhere(model.critics[0].output.weight).tolist() == [[0, 0]]
    assert actor is None or not model.actor.output.weight[1].any()


def test_mutual_losses():
    pair = {"critics": (ONLINE, PEER), "targets": (TARGET, PEER_TARGET)}
    mean_td = (0.9 * 4) ** 2 + (1 + 0.9 * 7) ** 2
    own_td = (0.9 * 2) ** 2 + (1 + 0.9 * 10) ** 2
    kl = 0.12011 + 0.11094
    assert loss("mutual-ddqn", **pair, kl_weight=0) == approx(mean_td)
    assert loss("mutual-ddqn", **pair, mean_td=False) == approx(own_td + kl, abs=1e-4)
    assert loss("mutual-ddqn", **pair, kl_weight=2) == approx(mean_td + 2 * kl, abs=1e-4)


def test_kl_pulls_each_member_to_a_constant_peer():
    model, _ = gradients("mutual-ddqn", (ONLINE, PEER), (TARGET, PEER_TARGET))
    # ∇ KL(peer ‖ own) = own − peer. The other direction, or a live peer, gives another figure.
    gap = 1 / (1 + math.exp(-1)) - 0.5
    assert [float(c.output.weight[0, 1]) for c in model.critics] == approx([gap, -gap], rel=1e-5)


def test_with_both_parts_off_each_member_learns_as_double_dqn():
    def learned(algo, critics, targets, **settings):
        agent, state = setup(algo, critics, max_grad_norm=1, adam_epsilon=1, **settings)
        state, learn = state._replace(targets=targets), jax.jit(agent.learn)
        for _ in range(3):
            state, _ = learn(state, BATCH, ONE, NO_NOISE, 0.1, False)
        return list(zip(state.model.critics, state.targets, strict=True))

    together = learned(
        "mutual-ddqn", (ONLINE, PEER), (TARGET, PEER_TARGET), mean_td=False, kl_weight=0
    )
    alone = learned("ddqn", (ONLINE,), (TARGET,)) + learned("ddqn", (PEER,), (PEER_TARGET,))
    jax.tree.map(np.testing.assert_array_equal, together, alone)


def test_polyak_step_and_gradient_clipping():
    agent, state = setup("dqn", (ONLINE,), tau=0.25, max_grad_norm=math.sqrt(2), adam_epsilon=1)
    state, _ = agent.learn(state._replace(targets=(TARGET,)), BATCH, ONE, NO_NOISE, 0.5, False)
    # The weight's gradient is clipped to −1, and Adam's first step is rate × g / (|g| + ε).
    assert state.model.critics[0].output.weight[0, 0] == approx(1.25, rel=1e-4)
    assert state.targets[0].output.weight[0, 0] == approx(0.25 * 1.25, rel=1e-4)


def test_discrete_sac_with_twin_critics_and_a_learned_alpha():
    twins = {"critics": (ONLINE, PEER), "targets": (TARGET, table([0, 0], [6, 1]))}
    settings = {"actor": table([0, 0], [0, 0]), "alpha": "auto", "alpha_start": 1}
    agent, state = setup("discrete-sac", twins["critics"], **settings)
    of = jax.value_and_grad(lambda m: agent.loss(m, twins["targets"], BATCH, ONE, NO_NOISE).loss)
    value, gradient = of(state.model)
    y = 1 + 0.9 * ((2 + 1) / 2 + math.log(2))
    assert value == approx((y - 1) ** 2 + y**2, rel=1e-5)
    assert gradient.log_alpha == approx(0.7 * math.log(2), rel=1e-5)


def test_sac_loss():
    def env():
        return Bandit(spaces.Box(-1, 1, (1,)), None, spaces.Discrete(2))

    # Q = its state's entry + 2 × action, and the policy is tanh(N(0, 1)).
    critic = table([1], [5], [2])
    agent, state = setup("sac", (critic,), env, table([0, 0], [0, 0]), alpha=0.5)
    batch, noise = BATCH._replace(action=0.5 * ONE[None]), np.array([0, 1], np.float32)
    of = jax.value_and_grad(lambda m, t, b: agent.loss(m, t, b, ONE, noise).loss, (0, 1))
    value, (model, targets) = jax.jit(of)(state.model, (critic,), batch)
    log_density = -0.5 - math.log(2 * math.pi) / 2 + 2 * math.log(math.cosh(1))
    error = 1 + 0.9 * (5 + 2 * math.tanh(1) - 0.5 * log_density) - 2
    assert value == approx(error**2, rel=1e-5)
    assert model.critics[0].output.weight.ravel().tolist() == approx([-2 * error, 0, -error])
    assert model.actor.output.weight.ravel().tolist() == approx([-2, -0.5, 0, 0])
    assert not any(x.any() for x in jax.tree.leaves(targets))
