"""Each agent's loss on one transition, with networks that are tables."""

import math
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from gymnasium import spaces
from probes import Bandit, Table
from pytest import approx

from valuerl.agents.iqn import ImplicitNetwork
from valuerl.agents.learning import Lesson, Now
from valuerl.agents.models import Valuation
from valuerl.networks.layers import Linear
from valuerl.networks.network import Network
from valuerl.networks.scaling import Horizon
from valuerl.replay.ring import Ring
from valuerl.replay.windows import Batch, Window
from valuerl.runs.plan import plan_new

ONE, NO_NOISE = np.ones(1, np.float32), np.zeros(0, np.float32)
# From state 0, action 0 pays 1 and leads to state 1, with a discount of 0.9.
BATCH = Batch((np.array([0]),), None, np.array([0]), ONE, ONE, 0.9 * ONE, (np.array([1]),), None)


def table(*rows):
    weight = np.array(rows, np.float32)
    return Network((), (), (), Linear(weight, np.zeros_like(weight[:1])))


ONLINE, TARGET = table([1, 2], [5, 3]), table([0, 0.5], [2, 4])
PEER, PEER_TARGET = table([0, 0], [0, 7]), table([0, 0], [6, 10])


def now(rate=0.0, noise=NO_NOISE, number=0):
    return Now(number, rate, False, 0.0, 0.0, np.float32(noise), np.zeros(2, np.uint32))


def setup(algo, critics, targets, env=lambda: Table([[(0, 0)] * 2] * 2), actor=None, **settings):
    algorithm = plan_new(env, {"algo": algo, "hidden": (), **settings}, may_step=False).algorithm
    state = algorithm.init(np.random.default_rng(0))
    model = replace(state.model, critics=critics, **({"actor": actor} if actor else {}))
    return algorithm, state._replace(model=model, targets=targets)


def loss(algo, critics=(ONLINE,), targets=(TARGET,), batch=BATCH, **settings):
    algorithm, state = setup(algo, critics, targets, **settings)
    return jax.jit(algorithm.loss)(state, batch, now()).td.item()


def loss_and_gradients(algorithm, state, batch=BATCH, noise=NO_NOISE):
    """The TD loss, and the whole loss's gradient for the model and for the target networks."""

    def total(model, targets, batch):
        losses = algorithm.loss(state._replace(model=model, targets=targets), batch, now(0, noise))
        return algorithm.total(model, losses, batch.weight), losses.td.mean()

    gradient, td = jax.jit(jax.grad(total, (0, 1), has_aux=True))(state.model, state.targets, batch)
    return td, *gradient


def gradients(algo, critics, targets, **settings):
    return loss_and_gradients(*setup(algo, critics, targets, **settings))[1:]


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
        algorithm, state = setup(
            algo, critics, targets, max_grad_norm=1, adam_epsilon=1, **settings
        )
        update = jax.jit(algorithm.update)
        for _ in range(3):
            state, _ = update(state, BATCH, now(0.1))
        return list(zip(state.model.critics, state.targets, strict=True))

    together = learned(
        "mutual-ddqn", (ONLINE, PEER), (TARGET, PEER_TARGET), mean_td=False, kl_weight=0
    )
    alone = learned("ddqn", (ONLINE,), (TARGET,)) + learned("ddqn", (PEER,), (PEER_TARGET,))
    jax.tree.map(np.testing.assert_array_equal, together, alone)


def test_polyak_step_and_gradient_clipping():
    settings = {"tau": 0.25, "max_grad_norm": math.sqrt(2), "adam_epsilon": 1}
    algorithm, state = setup("dqn", (ONLINE,), (TARGET,), **settings)
    state, _ = jax.jit(algorithm.update)(state, BATCH, now(0.5))
    # The weight's gradient is clipped to −1, and Adam's first step is rate × g / (|g| + ε).
    assert state.model.critics[0].output.weight[0, 0] == approx(1.25, rel=1e-4)
    assert state.targets[0].output.weight[0, 0] == approx(0.25 * 1.25, rel=1e-4)


def test_discrete_sac_with_twin_critics_and_a_learned_alpha():
    twins = {"critics": (ONLINE, PEER), "targets": (TARGET, table([0, 0], [6, 1]))}
    settings = {"actor": table([0, 0], [0, 0]), "alpha": "auto", "alpha_start": 1}
    value, gradient, _ = loss_and_gradients(*setup("discrete-sac", **twins, **settings))
    y = 1 + 0.9 * ((2 + 1) / 2 + math.log(2))
    assert value == approx((y - 1) ** 2 + y**2, rel=1e-5)
    assert gradient.log_alpha == approx(0.7 * math.log(2), rel=1e-5)


def box_bandit():
    return Bandit(spaces.Box(-1, 1, (1,)), None, spaces.Discrete(2))


BOX_BATCH = BATCH._replace(action=0.5 * ONE[None])


def test_sac_loss():
    # Q = its state's entry + 2 × action, and the policy is tanh(N(0, 1)).
    critics = (table([1], [5], [2]),)
    sac = setup("sac", critics, critics, box_bandit, table([0, 0], [0, 0]), alpha=0.5)
    value, model, targets = loss_and_gradients(*sac, BOX_BATCH, [0, 1])
    log_density = -0.5 - math.log(2 * math.pi) / 2 + 2 * math.log(math.cosh(1))
    error = 1 + 0.9 * (5 + 2 * math.tanh(1) - 0.5 * log_density) - 2
    assert value == approx(error**2, rel=1e-5)
    assert model.critics[0].output.weight.ravel().tolist() == approx([-2 * error, 0, -error])
    assert model.actor.output.weight.ravel().tolist() == approx([-2, -0.5, 0, 0])
    assert not any(x.any() for x in jax.tree.leaves(targets))


@pytest.mark.parametrize(("steady", "after", "miss"), [(False, 3, 0), (True, 4, 0.5)])
def test_lambda_ac_is_bold_only_while_no_action_changes_a_length(steady, after, miss):
    # A critic's outputs: Q, its forecast of the one-hot state's change, and the steps left.
    critics = (table([1, -1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]),) * 2
    targets = tuple(table([0, 0, 0, 0], [q, 0, 0, 0], [0, 0, 0, 0]) for q in (3, 5))
    algorithm, state = setup("lambda-ac", critics, targets, box_bandit, forecast=2)
    horizon = Horizon(np.float32(10 * steady), np.float32(0))
    units = replace(state.model.units, deviation=np.float32(1), horizon=horizon)
    state = state._replace(model=replace(state.model, units=units))
    losses = jax.jit(algorithm.loss)(state, BOX_BATCH, now(0, [0, 0]))
    assert losses.td.item() == approx(2 * (1 + 0.9 * after - 1) ** 2)
    assert losses.other.item() == approx(2 * 2 * miss)  # The change is (−1, 1).


@pytest.mark.parametrize(
    ("algo", "settings", "tried", "pull"),
    [
        ("auto", {}, 2, 0.1 * (math.tanh(2) - 0.5)),
        ("auto", {}, -2, 0),
        ("auto", {"leap": 0}, 2, 0),
        ("sac", {"leap": 0.3}, 2, 0.3 * (math.tanh(2) - 0.5)),
    ],
)
def test_only_a_leap_to_a_better_try_takes_an_actor_off_a_plateau(algo, settings, tried, pull):
    # Q = max(0, action − 0.5), so it has no slope at the actor's 0.
    rise = Linear(np.float32([[0], [0], [1]]), np.float32([[-0.5]]))
    critic = replace(table([1, 0, 0, 0]), hidden=(rise,), norms=(None,))
    algorithm, state = setup(algo, (critic,), (critic,), box_bandit, **settings)

    def actor_loss(actor, state, batch):
        if algo == "sac":
            learning = state._replace(model=replace(state.model, actor=actor))
            return algorithm.loss(learning, batch, now(0, [0, tried])).other.sum()
        model = replace(state.model, explorer=actor)
        return algorithm.actor_loss(model, model.critics[0], batch, now(0, [0, tried]))[0]

    gradient = jax.jit(jax.grad(actor_loss))(table([0, 0], [0, 0]), state, BOX_BATCH)
    assert gradient.output.bias[0, 0] == approx(-pull, abs=1e-6)


def test_td3_loss():
    # Q = its state's entry + 2 × action. The target actor says 0.5, and the noise ends at 0.3.
    critics, targets = (table([1], [0], [2]),) * 2, (table([0], [5], [2]), table([0], [4], [2]))
    algorithm, state = setup(
        "td3", critics, targets, box_bandit, table([0], [0]), target_noise_clip=0.3
    )
    state, losses = state._replace(extra=table([0], [math.atanh(0.5)])), jax.jit(algorithm.loss)
    for noise, action in [(1, 0.7), (9, 0.8), (-9, 0.2)]:
        td = losses(state, BOX_BATCH, now(noise=[noise])).td
        assert td.item() == approx(2 * (1 + 0.9 * (4 + 2 * action) - 2) ** 2, rel=1e-5)


def test_td3_moves_its_actor_up_the_first_critic_and_its_targets_every_second_update():
    critics = table([1], [0], [2]), table([0], [0], [-7])
    settings = {"optimizer": "sgd", "tau": 0.5, "scale_rewards": False}
    algorithm, state = setup("td3", critics, critics, box_bandit, table([0], [0]), **settings)
    state = state._replace(extra=state.model.actor)
    update = jax.jit(algorithm.update)
    first, second = (update(state, BOX_BATCH, now(0.01, [0], n))[0] for n in (0, 1))
    jax.tree.map(np.testing.assert_array_equal, first.targets, critics)
    assert not first.model.actor.output.bias.any()
    # The target is 1, so the first critic's slope falls by 0.01 × 2 × (2 − 1) × 0.5.
    assert second.model.actor.output.bias.item() == approx(0.01 * 1.99)
    assert second.extra.output.bias.item() == approx(0.01 * 1.99 / 2)
    assert second.targets[0].output.weight[2, 0] == approx(1.995)


def test_tqc_loss():
    # The pooled next quantiles are 0, 2, 1 and 9, of which 2 and 9 are dropped.
    targets = table([0, 0], [0, 2], [0, 0]), table([0, 0], [1, 9], [0, 0])
    critics = table([1, 4], [0, 0], [0, 0]), table([1, 1], [0, 0], [2, 2])
    settings = {"atoms": 2, "dropped_atoms": 1, "alpha": 1}
    tqc = setup("tqc", critics, targets, box_bandit, table([0, 0], [0, 0]), **settings)
    td, model, of_targets = loss_and_gradients(*tqc, BOX_BATCH, [0, 0])
    low, high = (1 + 0.9 * (z + math.log(2 * math.pi) / 2) for z in (0, 1))  # 1.83 and 2.73
    first = 0.25 * ((low - 1) ** 2 / 2 + high - 1.5) + 0.25 * ((3.5 - low) + (3.5 - high))
    second = (0.75 + 0.25) * (2 - low) ** 2 / 2 + (0.25 + 0.75) * (high - 2) ** 2 / 2
    assert td == approx((first + second) / 4, rel=1e-5)
    assert model.actor.output.bias[0, 0] == approx(-1)  # The slope of the mean of both critics.
    assert not any(x.any() for x in jax.tree.leaves(of_targets))


def test_pqn_returns_and_loss():
    algorithm, state = setup("pqn", (table([0, 8], [8, 0]),), (), gamma=0.5, trace=0.5)
    ring = Ring(algorithm.spaces, 8, 1, 0.5)
    rows = ring.blank_rows(7, 1)
    # An episode that a time limit cuts after three steps, and one that terminates after two.
    rows.reward[:, 0], rows.first[[0, 4]], rows.terminated[6] = (0, 1, 2, 4, 0, 2, 4), True, True

    @jax.jit
    def valued(state, rows):
        window = Window.of(ring, ring.add(ring.empty(), rows), np.array([1]), 6)
        return algorithm.returns(state, window, now()).centred, window.real

    returns, real = jax.device_get(valued(state, rows))
    assert returns[real].tolist() == [4.5, 6, 8, 5, 4]
    lesson = Lesson(*BATCH[:4], Valuation(3 * ONE))
    assert jax.jit(algorithm.loss)(state, lesson, now()).td.item() == 3**2 / 2


@pytest.mark.parametrize(
    ("cvar", "mask", "after"),
    [
        (1, None, lambda tau: 4 - 3 * ramp(tau)),
        (0.2, None, lambda tau: 2 + 0 * tau),
        (1, np.array([[False, True]]), lambda tau: 2 + 0 * tau),
    ],
)
def test_iqn_loss(cvar, mask, after):
    # φ(τ) = (1, ramp(τ)) and ψ = (1, 1). The first action's mean is higher, and its worst is lower.
    weight = np.zeros((64, 2), np.float32)
    weight[0, 0] = weight[1, 1] = 1
    embedding = Linear(weight, np.zeros((1, 2), np.float32))
    critics = (ImplicitNetwork(**vars(table([4, 2], [-3, 0])), embedding=embedding),)
    env = partial(Bandit, spaces.Discrete(2), None, spaces.Box(0, 1, (2,)))
    algorithm, state = setup("iqn", critics, critics, env, atoms=2, cvar=cvar)
    both = (np.ones((1, 2), np.float32),)
    batch = BATCH._replace(observation=both, next_observation=both, next_mask=mask)
    tau, next_tau = np.array(jax.random.uniform(now().key, (2, 1, 2)))[:, 0]
    errors = [(t, 1 + 0.9 * after(u) - (4 - 3 * ramp(t))) for t in tau for u in next_tau]
    terms = [abs(t - (e < 0)) * (e**2 / 2 if abs(e) < 1 else abs(e) - 0.5) for t, e in errors]
    td = jax.jit(algorithm.loss)(state, batch, now()).td
    assert td.item() == approx(sum(terms) / 2, rel=1e-5)


def ramp(tau):
    return max(0, math.cos(math.pi * tau))
