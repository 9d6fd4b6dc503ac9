"""Tasks whose observation doesn't tell the state."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation


class Cue(gym.Env):
    """A cue of −1 or 1 shows once, beside noise. `delay` steps later, naming it pays 1."""

    observation_space = spaces.Box(-1, 1, (3,))

    def __init__(self, delay=50, box=False):
        self.delay = delay
        self.action_space = spaces.Box(-1, 1, (1,)) if box else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.choice([-1, 1]), 0
        return self.look(), {}

    def look(self):
        cue, is_asked = self.cue * (self.time == 0), self.time == self.delay
        return np.float32([cue, is_asked, self.np_random.uniform(-1, 1)])

    def step(self, action):
        over = self.time == self.delay
        self.time += 1
        return self.look(), float(over and (np.sum(action) > 0) == (self.cue > 0)), over, False, {}


def without_velocities(name, velocities, **kwargs):
    """They read 0, as in RL Baselines3 Zoo."""
    env = gym.make(name, **kwargs).unwrapped
    shown = np.float32([i not in velocities for i in range(*env.observation_space.shape)])
    return TransformObservation(env, lambda observation: observation * shown, None)


gym.register("Cue-v0", Cue)
for name, velocities, steps in [("CartPole", (1, 3), 500), ("Pendulum", (2,), 200)]:
    kwargs = {"name": f"{name}-v1", "velocities": velocities}
    gym.register(f"{name}NoVel-v1", without_velocities, max_episode_steps=steps, kwargs=kwargs)
