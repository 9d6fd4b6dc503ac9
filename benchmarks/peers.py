"""One measurement of Stable-Baselines3 or SBX. It takes a job as JSON, and prints JSON."""

import json
import sys
import time
import timeit
from importlib import import_module

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecNormalize

# What the ladder's published results used, where it differs from the peers' defaults.
PUBLISHED = {
    "LunarLander-v3": {  # RL Baselines3 Zoo
        "learning_rate": 6.3e-4,
        "batch_size": 128,
        "buffer_size": 50_000,
        "learning_starts": 0,
        "gamma": 0.99,
        "target_update_interval": 250,
        "train_freq": 4,
        "gradient_steps": 4,
        "exploration_fraction": 0.12,
        "exploration_final_eps": 0.1,
        "policy_kwargs": {"net_arch": [256, 256]},
    },
    "BipedalWalker-v3": {  # RL Baselines3 Zoo, but for gSDE, which SBX lacks
        "learning_rate": 7.3e-4,
        "buffer_size": 300_000,
        "learning_starts": 10_000,
        "gamma": 0.98,
        "tau": 0.02,
        "train_freq": 64,
        "gradient_steps": 64,
        "policy_kwargs": {"net_arch": [400, 300]},
    },
    "Hopper-v5": {"learning_starts": 10_000},  # RL Baselines3 Zoo
    "ALE/Pong-v5": {"batch_size": 32, "train_freq": 10, "buffer_size": 100_000},  # Tianshou
}
PPO_ON_ATARI = {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "clip_range": 0.1}  # The Zoo's.
RECURRENT_PPO = {  # RL Baselines3 Zoo, each with its number of environments.
    "hidden:CartPoleNoVel-v1": (
        8,
        {
            "n_steps": 32,
            "batch_size": 256,
            "gae_lambda": 0.8,
            "gamma": 0.98,
            "n_epochs": 20,
            "learning_rate": lambda left: 1e-3 * left,
            "clip_range": lambda left: 0.2 * left,
        },
    ),
    "hidden:PendulumNoVel-v1": (
        4,
        {
            "n_steps": 1024,
            "gamma": 0.9,
            "learning_rate": 1e-3,
            "use_sde": True,
            "sde_sample_freq": 4,
        },
    ),
}
EVAL_EVERY, FINAL_EPISODES, CONFIRMING = 10_000, 20, 1.7  # As in valuerl's rule for stopping.


class EnvPool(VecEnv):
    """EnvPool behind the peers' interface, which resets in the step that ends an episode."""

    def __init__(self, name, size):
        self.pool = import_module("envpool").make_gymnasium(name, num_envs=size, num_threads=1)
        super().__init__(size, self.pool.observation_space, self.pool.action_space)

    def reset(self):
        return self.pool.reset()[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observation, reward, terminated, truncated, _ = self.pool.step(self.actions)
        infos = [{} for _ in reward]
        for i in np.flatnonzero(terminated | truncated):
            infos[i]["terminal_observation"] = observation[i].copy()
            infos[i]["TimeLimit.truncated"] = not terminated[i]
            observation[i] = self.pool.reset(np.array([i]))[0][0]
        return observation, reward, terminated | truncated, infos

    def get_attr(self, *_, **__):
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = get_attr


def make_envs(name, size, simulator=None, **atari):
    if simulator == "envpool":
        return EnvPool(name, size)
    if name.startswith("ALE/"):
        gym.register_envs(import_module("ale_py"))
        # The peer's own preprocessing skips the frames.
        options = {"frameskip": 1, "render_mode": None} | atari
        whole_games = {"terminal_on_life_loss": False}
        games = make_atari_env(name, size, env_kwargs=options, wrapper_kwargs=whole_games)
        return VecFrameStack(games, 4)
    return DummyVecEnv([lambda: gym.make(name, disable_env_checker=True)] * size)


def speed(library, env, n_envs, settings):
    s = settings
    train_freq = max(1, s["steps_per_update"] // n_envs)
    options = {
        "batch_size": s["batch_size"],
        "buffer_size": s["replay_size"],
        "learning_starts": 0,
        "train_freq": train_freq,
        "gradient_steps": train_freq * n_envs // s["steps_per_update"],
        "tau": s.get("tau", 1.0),
    }
    if s["algo"] == "dqn":
        options["target_update_interval"] = s.get("target_period", s["steps_per_update"])
    if not env.startswith("ALE/"):
        options["policy_kwargs"] = {"net_arch": s["hidden"]}
    algorithm = getattr(import_module(library), s["algo"].upper())
    policy = "CnnPolicy" if env.startswith("ALE/") else "MlpPolicy"
    model = algorithm(policy, make_envs(env, n_envs, s.get("simulator")), **options)
    model.learn(s["steps"] // 4)
    first, started = model.num_timesteps, time.perf_counter()
    model.learn(s["steps"] * 3 // 4, reset_num_timesteps=False)
    return (model.num_timesteps - first) / (time.perf_counter() - started)


def ladder_envs(env, size=1):
    return make_envs(env, size, repeat_action_probability=0)


def published(library, env, algo, **changes):
    """PPO has its defaults, and on Atari the Zoo's settings."""
    is_atari, options, size = env.startswith("ALE/"), PUBLISHED.get(env, {}), 1
    if algo == "ppo":
        options, size = (PPO_ON_ATARI, 8) if is_atari else ({}, 1)
    algorithm = getattr(import_module(library), algo.upper())
    policy = "CnnPolicy" if is_atari else "MlpPolicy"
    return algorithm(policy, ladder_envs(env, size), **options | changes)


def returns(model, env, episodes, seed):
    envs = ladder_envs(env)
    envs.seed(seed)
    played = evaluate_policy(model, envs, episodes, return_episode_rewards=True, warn=False)
    return np.array(played[0], float)


def published_speed(library, env, algo):
    model = published(library, env, algo, **({} if algo == "ppo" else {"learning_starts": 0}))
    speeds, deadline = [], time.perf_counter() + 15
    # The first stretches compile, so the fastest one counts.
    while len(speeds) < 3 or time.perf_counter() < deadline:
        first, started = model.num_timesteps, time.perf_counter()
        model.learn(640, reset_num_timesteps=False)
        speeds.append((model.num_timesteps - first) / (time.perf_counter() - started))
    return max(speeds)


def score_after(library, env, algo, steps):
    model = published(library, env, algo, seed=0).learn(steps)
    return returns(model, env, 2 if env.startswith("ALE/") else 10, 1).mean()


def climb(library, env, algo, seed, score, steps, most_steps):
    """Train on the published schedule of `steps`, until new episodes confirm the score."""
    model = published(library, env, algo, seed=seed)
    outcome = {"steps": most_steps, "best": -np.inf, "score": None}

    def goes_on(*_):
        if model.num_timesteps % EVAL_EVERY:
            return True
        seen = returns(model, env, 5, 1_000 + seed).mean()
        outcome["best"] = max(outcome["best"], seen)
        print(model.num_timesteps, seen, file=sys.stderr, flush=True)
        if seen >= score:
            new = returns(model, env, FINAL_EPISODES, 2_000 + seed)
            if new.mean() - CONFIRMING * new.std(ddof=1) / len(new) ** 0.5 >= score:
                final = returns(model, env, FINAL_EPISODES, 3_000 + seed).mean()
                outcome.update(steps=model.num_timesteps, score=final)
        return outcome["score"] is None and model.num_timesteps < most_steps

    model.learn(steps, callback=goes_on)
    return outcome


def ppo_climb(env, seed, score, steps):
    """CPU seconds but for evaluating, steps and score. With no Zoo entry, PPO's defaults."""
    size, options = RECURRENT_PPO.get(env, (8, {"n_steps": 256}))
    envs = VecNormalize(make_envs(env, size), gamma=options.get("gamma", 0.99))
    if env in RECURRENT_PPO:
        network = {"lstm_hidden_size": 64, "net_arch": [64], "ortho_init": False}
        network["activation_fn"] = import_module("torch").nn.ReLU
        algorithm = import_module("sb3_contrib").RecurrentPPO
        model = algorithm("MlpLstmPolicy", envs, seed=seed, policy_kwargs=network, **options)
    else:
        model = import_module("stable_baselines3").PPO("MlpPolicy", envs, seed=seed, **options)
    scored = VecNormalize(make_envs(env, FINAL_EPISODES), training=False, norm_reward=False)
    seconds, started, seen = 0.0, 0.0, -np.inf

    def goes_on(*_):
        nonlocal seconds, started, seen
        if model.num_timesteps % 4096 == size:  # Just after it has learned.
            seconds += time.process_time() - started
            scored.obs_rms = envs.obs_rms
            scored.seed(1_000 + seed)
            seen = float(evaluate_policy(model, scored, FINAL_EPISODES, warn=False)[0])
            started = time.process_time()
        return seen < score

    model.learn(steps + 4096, callback=goes_on)
    return seconds, model.num_timesteps, seen


def zoo_dqn(seed):
    """RL Baselines3 Zoo's tuned settings for LunarLander."""
    model = published("stable_baselines3", "LunarLander-v3", "dqn", seed=seed)
    model.learn(100_000)
    started = time.perf_counter()
    score, _ = evaluate_policy(model, gym.make("LunarLander-v3"), 100, warn=False)
    return {"score": float(score), "scoring_seconds": time.perf_counter() - started}


def predict(hidden):
    model = import_module("stable_baselines3").DQN(
        "MlpPolicy", "LunarLander-v3", buffer_size=10, policy_kwargs={"net_arch": hidden}
    )
    observation = np.zeros(8, np.float32)
    calls = timeit.repeat(lambda: model.predict(observation, deterministic=True), number=1000)
    return min(calls) / 1000


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    measures = {
        f.__name__: f
        for f in (speed, published_speed, score_after, climb, ppo_climb, zoo_dqn, predict)
    }
    measure = measures[job.pop("measure")]
    print(json.dumps(measure(**job)))
