"""Play an exported policy with only onnxruntime, NumPy and Gymnasium.

valuerl export runs/lander --out policy.onnx
python run_onnx.py policy.onnx
"""

import argparse

import gymnasium as gym
import numpy as np
import onnxruntime


def play(session: onnxruntime.InferenceSession, env: gym.Env, seed: int) -> float:
    masked = any(node.name == "action_mask" for node in session.get_inputs())
    observation, info = env.reset(seed=seed)
    score, ended = 0.0, False
    while not ended:
        inputs = {"observation": np.array([observation], env.observation_space.dtype)}
        if masked:
            inputs["action_mask"] = np.array([info["action_mask"]], bool)
        (actions,) = session.run(["action"], inputs)
        observation, reward, terminated, truncated, info = env.step(actions[0])
        score, ended = score + float(reward), terminated or truncated
    return score


def main() -> None:
    parser = argparse.ArgumentParser(description="Play an exported policy.")
    parser.add_argument("model", nargs="?", default="policy.onnx")
    parser.add_argument("--env", default="LunarLander-v3")
    parser.add_argument("--episodes", type=int, default=20)
    options = parser.parse_args()
    session = onnxruntime.InferenceSession(options.model, providers=["CPUExecutionProvider"])
    with gym.make(options.env) as env:
        returns = [play(session, env, seed) for seed in range(options.episodes)]
    print(f"Mean return over {len(returns)} episodes: {np.mean(returns):.1f}")


if __name__ == "__main__":
    main()
