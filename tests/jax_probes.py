import jax.numpy as jnp
from gymnax.environments import environment, spaces


class Loop(environment.Environment):
    """State 0 pays nothing and leads to state 1, which pays 1 for ever. Cut after 3 steps."""

    default_params = environment.EnvParams(max_steps_in_episode=3)

    def reset_env(self, key, params):
        return jnp.array(0), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        following = environment.EnvState(time=state.time + 1)
        return jnp.array(1), following, jnp.minimum(state.time, 1.0), jnp.array(False), {}

    def action_space(self, params):
        return spaces.Discrete(1)

    def observation_space(self, params):
        return spaces.Discrete(2)
