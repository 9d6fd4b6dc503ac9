import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space
from probes import blank_model

from valuerl.errors import RunError, UsageError
from valuerl.networks.heads import CategoricalHead, QuantileHead
from valuerl.policy import Conditions, Policy
from valuerl.shipping import export as exporting
from valuerl.shipping import graph
from valuerl.shipping.agreement import disagreement
from valuerl.shipping.export import export
from valuerl.spaces.action_spaces import describe_actions
from valuerl.spaces.described import Spaces
from valuerl.spaces.observations import describe_observations

EXAMPLE = Path(__file__).parents[1] / "examples" / "run_onnx.py"
VECTOR = Box(-3, 3, (5,))
NESTED = Dict(
    goal=Discrete(5, start=-2),
    arm=Tuple([Box(-9, 9, (2, 2), np.float64), MultiBinary(3)]),
    camera=Box(0, 255, (8, 8, 3), np.uint8),
)
LOPSIDED = Box(np.array([0, -5.0]), np.array([1, -1.0]), dtype=np.float64)
DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float64"

CENTRED = {"scale_rewards": True, "center_rewards": True}

CASES = {
    "dueling, LayerNorm, noisy, scaled": (
        VECTOR,
        Discrete(4, start=-1),
        {"dueling": True, "layer_norm": True, "noisy": True, "normalize": True},
    ),
    "all of auto's scaling": (
        NESTED,
        Discrete(4),
        {"normalize": True, "normalize_images": True, "advantage_learning": 0.8, **CENTRED},
    ),
    "SAC, centred": (VECTOR, LOPSIDED, {"family": "sac", "critics": 2, **CENTRED}),
    "quantile members": (
        Discrete(9, start=3),
        Discrete(3),
        {"head": QuantileHead(7), "critics": 3},
    ),
    "categorical, masked MultiDiscrete": (
        MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 5]]),
        MultiDiscrete([3, 2], start=[5, -1]),
        {"head": CategoricalHead(11, -5.0, 5.0), "dueling": True, "masked": True},
    ),
    "discrete SAC, nested": (
        NESTED,
        Discrete(6),
        {"family": "discrete-sac", "critics": 2, "soft": True, "masked": True, "normalize": True},
    ),
    "SAC, lopsided float64": (VECTOR, LOPSIDED, {"family": "sac", "critics": 2, "soft": True}),
    "lambda-ac": (
        VECTOR,
        LOPSIDED,
        {"family": "lambda-ac", "layer_norm": True, "normalize": True, "damp_spikes": True},
    ),
    "slim": (
        Box(0, 255, (2, 84, 84), np.uint8),
        Discrete(3),
        {"slim_images": True, "normalize_images": True},
    ),
    "TD3": (VECTOR, LOPSIDED, {"family": "td3", "critics": 2, "scale_rewards": True}),
    "TQC": (VECTOR, LOPSIDED, {"family": "tqc", "critics": 2, "atoms": 5, "soft": True}),
    "IQN": (
        VECTOR,
        Discrete(3),
        {"family": "iqn", "acting_atoms": 4, "cvar": 0.5, "dueling": True},
    ),
    "PQN": (Box(0, 1, (6, 6, 2), bool), Discrete(3), {"layer_norm_images": True}),
    "SAC, whole actions": (Box(-1, 1, ()), Box(-40, 90, (2, 2), np.int16), {"family": "sac"}),
    "Nature CNN, channels first": (Box(0, 255, (4, 40, 36), np.uint8), Discrete(18), {}),
    "small CNN, stacked colour": (Box(0, 1, (2, 7, 9, 3)), Discrete(2), {}),
    "every dtype": (
        Tuple([Box(0, 1, (2,), np.dtype(name)) for name in DTYPES.split()]),
        MultiDiscrete([[2, 2], [3, 1]]),
        {"normalize": True},
    ),
}


def policy_for(observations, actions, masked=False, **parts):
    spaces = Spaces(describe_observations(observations), describe_actions(actions, masked))
    model, rng = blank_model(spaces, **{"hidden": (16, 8)} | parts), np.random.default_rng(0)
    # Fresh scalers and norms change nothing, so leaving them out would go unseen.
    model = jax.tree.map(lambda x: x + rng.uniform(-0.1, 0.1, x.shape).astype(x.dtype), model)
    return Policy(model, Conditions())


def with_outputs(policy, values):
    """The policy, with these Q-values in every state."""
    (critic,) = policy.model.critics
    output = replace(critic.output, weight=critic.output.weight * 0, bias=np.float32([values]))
    return Policy(replace(policy.model, critics=(replace(critic, output=output),)), Conditions())


def session_of(policy):
    return onnxruntime.InferenceSession(graph.convert(policy).SerializeToString())


@pytest.mark.parametrize("case", CASES)
def test_the_model_answers_as_the_policy_does(case, tmp_path):
    observations, actions, parts = CASES[case]
    policy = policy_for(observations, actions, **parts)
    path = export(policy, tmp_path / "policy.onnx")
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    assert [node.name for node in session.get_outputs()] == ["action", "q_values"]
    assert {node.shape[0] for node in session.get_inputs() + session.get_outputs()} == {"batch"}

    space = batch_space(observations, 64)
    space.seed(0)
    batch, mask = space.sample(), None
    arrays = [leaf.pick(batch) for leaf in policy.spaces.leaves]
    if policy.spaces.actions.masked:
        mask = np.random.default_rng(1).random((64, sum(policy.spaces.actions.sizes))) < 0.5
        mask[:, [0, -1]] = True
        arrays.append(mask)
    names = [node.name for node in session.get_inputs()]
    action, q = session.run(None, dict(zip(names, arrays, strict=True)))
    assert all(row in actions for row in action)
    np.testing.assert_allclose(action, policy.act(batch, action_mask=mask), atol=1e-5)
    wanted = policy.q_values(batch, action if isinstance(actions, Box) else None)
    np.testing.assert_allclose(q, wanted, rtol=1e-5, atol=1e-5, strict=True)


def test_inputs_are_named_by_their_place_and_keep_their_types():
    inputs = session_of(policy_for(NESTED, Discrete(2), masked=True)).get_inputs()
    assert [(node.name, node.type, node.shape[1:]) for node in inputs] == [
        ("observation.arm.0", "tensor(double)", [2, 2]),
        ("observation.arm.1", "tensor(int8)", [3]),
        ("observation.camera", "tensor(uint8)", [8, 8, 3]),
        ("observation.goal", "tensor(int64)", []),
        ("action_mask", "tensor(bool)", [2]),
    ]


def test_keys_that_would_collide_get_distinct_inputs():
    policy = policy_for(Dict({"a.ü b": VECTOR, "a": Dict({"ü b": VECTOR})}), Discrete(2))
    names = [node.name for node in session_of(policy).get_inputs()]
    assert names == ["observation['a']['ü b']", "observation['a.ü b']"]


def test_the_mask_and_the_start_are_inside_the_graph():
    policy = with_outputs(policy_for(VECTOR, Discrete(3, start=10), masked=True), [1, 100, 2])
    mask = np.array([[1, 1, 1], [1, 0, 1], [1, 0, 0]], bool)
    inputs = {"observation": np.zeros((3, 5), np.float32), "action_mask": mask}
    action, q = session_of(policy).run(None, inputs)
    assert action.tolist() == [11, 12, 10]
    assert q.tolist() == [[1, 100, 2]] * 3


def test_only_a_near_tie_may_go_either_way():
    policy = policy_for(VECTOR, Discrete(2))
    session = session_of(with_outputs(policy, [1, 1.00001]))
    assert disagreement(with_outputs(policy, [1.00001, 1]), session) is None
    assert "Q-values" in disagreement(with_outputs(policy, [1, 1.001]), session)


@pytest.mark.parametrize(
    ("family", "actions"), [("discrete-sac", Discrete(6)), ("sac", Box(-1, 1, (2,)))]
)
def test_a_model_that_acts_otherwise_is_not_written(family, actions, tmp_path, monkeypatch):
    policy = policy_for(VECTOR, actions, family=family)
    other = replace(policy.model, actor=jax.tree.map(np.negative, policy.model.actor))
    monkeypatch.setattr(exporting, "convert", lambda _: graph.convert(Policy(other, Conditions())))
    path = tmp_path / "policy.onnx"
    path.write_text("older")
    with pytest.raises(RunError, match="actions are not the policy's"):
        export(policy, path)
    assert {file: file.read_text() for file in tmp_path.iterdir()} == {path: "older"}


@pytest.mark.parametrize(
    ("out", "message"),
    [("absent/policy.onnx", "no folder"), ("policy.pt", "end in .onnx"), (".", "is a folder")],
)
def test_a_bad_destination_is_refused_first(out, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        export(tmp_path / "no-such-run", tmp_path / out)


def test_the_example_plays_a_stored_policy_without_valuerl(tmp_path):
    env = gym.make("LunarLander-v3")
    policy = policy_for(env.observation_space, env.action_space)
    policy.save(tmp_path / "policy.safetensors")
    path = export(tmp_path / "policy.safetensors", tmp_path / "policy.onnx")
    (observation, _), score, ended = env.reset(seed=0), 0.0, False
    while not ended:
        observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
        score, ended = score + reward, terminated or truncated

    for name in ("valuerl", "jax", "onnx"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    script = tmp_path / EXAMPLE.name  # Its folder comes first on the path, and hides those three.
    script.write_bytes(EXAMPLE.read_bytes())
    output = subprocess.check_output([sys.executable, script, path, "--episodes", "1"], text=True)
    assert output.strip() == f"Mean return over 1 episodes: {score:.1f}"


def with_spaces(policy, **changes):
    architecture = replace(policy.model.architecture, spaces=replace(policy.spaces, **changes))
    return Policy(replace(policy.model, architecture=architecture), Conditions())


def test_origins_are_subtracted_in_64_bits(tmp_path):
    dtypes = {np.float64: 1.8e9, np.int64: 18 * 10**17 + 1, np.uint64: 18 * 10**17 + 1}
    plain = policy_for(Tuple([Box(0, 1, (1,), dtype) for dtype in dtypes]), Discrete(2))
    pairs = zip(plain.spaces.leaves, dtypes.values(), strict=True)
    policy = with_spaces(plain, leaves=tuple(replace(leaf, origin=(x,)) for leaf, x in pairs))
    session = onnxruntime.InferenceSession(export(policy, tmp_path / "policy.onnx"))
    feed = {
        f"observation.{i}": np.array([[origin - 3]], dtype)
        for i, (dtype, origin) in enumerate(dtypes.items())
    }
    np.testing.assert_allclose(session.run(None, feed)[1][0], plain.q_values([[-3]] * 3), atol=1e-5)


def test_a_mask_in_the_observation_needs_no_input_of_its_own(tmp_path):
    policy = policy_for(Dict(action_mask=MultiBinary(3), x=VECTOR), Discrete(3), masked=True)
    policy = with_spaces(with_outputs(policy, [1, 100, 2]), mask_in_observation=True)
    session = onnxruntime.InferenceSession(export(policy, tmp_path / "policy.onnx"))
    feed = {"observation.action_mask": np.int8([[1, 0, 1]]), "observation.x": np.ones((1, 5), "f")}
    assert session.run(None, feed)[0].tolist() == [2]
