import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend.core import subjaxprs
from probes import Counter, one_round, trainee_for, transitions
from pytest import approx

from valuerl.networks.scaling import Horizon
from valuerl.replay.ring import Ring
from valuerl.replay.samplers import Prioritized, Recent, Uniform
from valuerl.replay.sources import Rollout
from valuerl.replay.windows import Window
from valuerl.spaces.actions import DiscreteActions
from valuerl.spaces.described import Spaces
from valuerl.spaces.observations import Leaf

add, gather = jax.jit(Ring.add, static_argnums=0), jax.jit(transitions, static_argnums=(0, 3))
draw = jax.jit(lambda sampler, bits: sampler.draw(bits, 1.0))
ENDLESS = Horizon(np.float32(100), np.float32(0))
# Spread evenly over the range, and with a prime stride also over its remainders.
BITS = np.arange(4096, dtype=np.uint32) * 1_048_573


def ring_of(stack, *arguments):
    frames = Leaf((), "image", (stack, 1, 1), "float32", channel_axes=(0,), stacked=True)
    return Ring(Spaces((frames,), DiscreteActions((2,), (0,), (), True)), *arguments)


def rows_of(ring, endings):
    """Numbered rows. `endings[time][env]` is 0 to go on, 1 to terminate and 2 to truncate."""
    endings = np.array(endings)
    rows = ring.blank_rows(*endings.shape)
    numbers = 1 + np.arange(endings.size).reshape(endings.shape)
    rows.observation[0][..., 0, 0] = rows.action[:] = rows.reward[:] = numbers
    rows.mask[..., 0] = numbers % 3 == 0
    rows.first[0] = True
    for t in range(1, len(endings)):
        rows.first[t] = ~rows.first[t - 1] & (endings[t - 1] > 0)
    rows.terminated[:] = ~rows.first & (endings == 1)
    return rows


def naive_transitions(ring, rows, time, n_step):
    """From plain lists of episodes."""
    transitions = set()
    for env in range(ring.num_envs):
        episodes = []
        for t in range(time):
            if rows.first[t, env]:
                episodes.append([])
            episodes[-1].append((t, int(rows.action[t, env])))
        for episode in episodes:
            frames = [0] * (ring.stack - 1) + [number for _, number in episode]
            for i, (t, number) in enumerate(episode):
                if i == 0 or t < time - -(-ring.size // ring.num_envs):
                    continue
                window = episode[i : i + n_step]
                reward = sum(r * ring.gamma**k for k, (_, r) in enumerate(window))
                discount = 0 if rows.terminated[window[-1][0], env] else ring.gamma ** len(window)
                before, after = (
                    tuple(frames[j : j + ring.stack]) for j in (i - 1, i + len(window) - 1)
                )
                masks = before[-1] % 3 == 0, after[-1] % 3 == 0
                transitions.add((before, after, number, reward, discount, *masks))
    return transitions


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(
    ("stack", "size", "envs", "n_step", "chunk"),
    [(1, 5, 1, 1, 1), (4, 20, 3, 3, 4), (2, 16, 2, 5, 3)],
)
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_replay_equals_a_naive_list(stack, size, envs, n_step, chunk, prioritized, data):
    ring = ring_of(stack, size, envs, 0.5, Prioritized if prioritized else Uniform)
    row = st.lists(st.sampled_from([0, 0, 0, 0, 1, 2]), min_size=envs, max_size=envs)
    rows = rows_of(ring, data.draw(st.lists(row, min_size=36, max_size=36)))
    replay = jax.jit(Ring.empty, static_argnums=0)(ring)
    for time in range(chunk, 37, chunk):
        replay = add(ring, replay, jax.tree.map(lambda x, t=time: x[t - chunk : t], rows))
        if expected := naive_transitions(ring, rows, time, n_step):
            slots, counts = np.unique(draw(replay.sampler, BITS)[0], return_counts=True)
            b = jax.device_get(gather(ring, replay, np.resize(slots, 32), n_step))
            stacks = (
                map(tuple, x[0].reshape(32, -1).tolist())
                for x in (b.observation, b.next_observation)
            )
            others = b.action, b.reward, b.discount, b.mask[:, 0], b.next_mask[:, 0]
            assert set(zip(*stacks, *(x.tolist() for x in others), strict=True)) == expected
            assert counts.max() - counts.min() <= 3


@pytest.mark.parametrize(("ending", "targets"), [(2, [4, 6, 8]), (1, [3, 4, 4])])
def test_n_step_windows_stop_at_an_ending(ending, targets):
    ring = ring_of(1, 10, 1, 0.5)
    rows = rows_of(ring, [[0], [0], [0], [ending], [0], [0]])
    rows.reward[:, 0] = 0, 1, 2, 4, 0, 99
    batch = gather(ring, add(ring, ring.empty(), rows), np.array([1, 2, 3]), 3)
    assert (batch.reward + batch.discount * 8).tolist() == targets


def test_priorities():
    ring = ring_of(1, 1000, 1, 0.5, Prioritized)
    rows = rows_of(ring, [[0]] * 3)
    replay = add(ring, ring.empty(), rows)
    sampler = replay.sampler.reprioritized(np.array([1, 2]), np.array([1.0, 3.0]))
    slots, weights = jax.device_get(draw(sampler, BITS))
    assert np.bincount(slots) / len(BITS) == approx([0, 0.25, 0.75], abs=1e-3)
    assert [*np.unique(weights[slots == 1]), *np.unique(weights[slots == 2])] == approx([1, 1 / 3])
    later = add(ring, replay._replace(sampler=sampler), jax.tree.map(lambda x: x[1:2], rows))
    assert later.sampler.levels[0][0, 3] == 3


def test_recent_steps_are_drawn_in_proportion_to_their_place():
    ring = ring_of(1, 4, 1, 0.5, Recent)
    replay = ring.empty()
    for row in range(7):
        replay = add(
            ring, replay, jax.tree.map(lambda x, t=row: x[t : t + 1], rows_of(ring, [[0]] * 7))
        )
    drawn = np.bincount(gather(ring, replay, draw(replay.sampler, BITS)[0]).action) / len(BITS)
    assert drawn * 16 == approx([0, 0, 0, 0, 1, 3, 5, 7], abs=0.02)


def test_the_sum_tree_is_as_deep_as_the_log_of_its_size():
    trees = [jax.eval_shape(lambda n=n: Prioritized.empty(16**n, 1)) for n in (2, 4, 6)]
    assert [len(tree.levels) for tree in trees] == [2, 4, 6]


def test_training_samples_only_real_successions_even_from_a_reused_array():
    replays = []
    for reuse in (False, True):
        with trainee_for(lambda reuse=reuse: Counter(reuse), algo="dqn", replay_size=128) as one:
            for _ in range(12):
                one_round(one)
        replays.append(one.trainer.state.replay)
    jax.tree.map(np.testing.assert_array_equal, *replays)
    batch = gather(one.ring, replays[1], draw(replays[1].sampler, BITS)[0])
    assert np.unique(batch.next_observation[0] - batch.observation[0], axis=0).tolist() == [[0, 1]]
    assert one.clock.steps < 12 * 32


def traced_round(one):
    trainer, s = one.trainer, one.algorithm.settings
    noise, rng = one.algorithm.noise_size(one.model), np.random.default_rng(0)
    updates = trainer.learner.plan(s, range(1), 1, noise, ENDLESS, rng)
    rows = one.ring.blank_rows(s.round_length, s.num_envs)
    return trainer._learn.trace(trainer.state.agent, one.trainer.state.replay, rows, updates)


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_round_of_learning_never_copies_the_replay(prioritized):
    def scratch(size):
        with trainee_for(Counter, prioritized=prioritized, replay_size=size, steps=size) as trainer:
            return traced_round(trainer).lower().compile().memory_analysis().temp_size_in_bytes

    # A GPU's products have a fixed workspace of 32 MiB, in which a small copy could hide.
    assert scratch(2 * 10**7) - scratch(1_000) < 10**6


@pytest.mark.parametrize("algo", ["dqn", "rainbow", "qr-dqn", "discrete-sac", "mutual-ddqn"])
def test_a_round_of_learning_has_no_write_that_a_gpu_would_make_row_by_row(algo):
    def equations(program):
        yield from program.eqns
        for inner in subjaxprs(program):
            yield from equations(inner)

    with trainee_for(Counter, algo=algo) as trainer:
        program = traced_round(trainer).jaxpr.jaxpr
    writes = [e for e in equations(program) if e.primitive.name in ("scatter", "scatter-add")]
    assert {write.params["unique_indices"] for write in writes} == {True}


def test_a_rollout_passes_over_each_new_step_once_in_each_epoch():
    source = Rollout(ring_of(2, 8, 2))
    rows = rows_of(source.ring, [[0, 0]] * 5 + [[1, 0]] + [[0, 0]] * 2)
    replay = source.ring.empty()
    for part in (slice(4), slice(4, 8)):
        replay = add(source.ring, replay, jax.tree.map(lambda x, part=part: x[part], rows))
    window, places = source.deal(replay, source.bits(np.random.default_rng(0), (3, 7), 7))
    epochs = np.ravel(window.reward)[places].tolist()
    assert [sorted(epoch) for epoch in epochs] == [[9, 10, 11, 12, 14, 15, 16]] * 3
    assert epochs[0] != epochs[1]


def test_a_window_that_is_read_in_parts_keeps_its_order():
    ring = ring_of(1, 400, 2)
    replay = add(ring, ring.empty(), rows_of(ring, np.zeros((200, 2))))
    window = Window.of(
        ring, replay, np.arange(2, 209), 2
    )  # 621 states: two parts, with one to spare.
    numbers = window.at_states(lambda observation, mask, action: observation[0][:, 0, 0, 0])
    assert np.array_equal(numbers, 1 + window.slots)
