"""An exploration bonus, by random network distillation.

A predictor learns to copy a fixed random network, and so errs most in states that are new.

valuerl train FrozenLake8x8-v1 --algo curiosity:Curious
"""

from jax.numpy.linalg import norm

from valuerl.agents.rules import DoubleDQN


class Curious(DoubleDQN):
    bonus: float = 1.0  # The reward for a state that the predictor knows nothing of.
    patience: float = 30.0  # The predictor learns this much more slowly, so that novelty lasts.

    def init(self, rng):
        random, predictor = (self.create_network(rng, outputs=16) for _ in range(2))
        extra = random, predictor, self.optimizer.init(predictor)
        return super().init(rng)._replace(extra=extra)

    def rewards(self, state, window):
        def of(observation, mask, action):
            return novelty(*state.extra[:2], state.model.inputs(observation))

        return window.reward + self.bonus * window.at_states(of, slice(1, None))

    def update(self, state, batch, now):
        random, predictor, moments = state.extra

        def loss(predictor):
            inputs = state.model.inputs(batch.observation)
            error = predictor(inputs) - random(inputs)
            return (error**2).mean(), novelty(random, predictor, inputs).mean()

        predictor, moments, mean = self.optimizer.descend(
            loss, predictor, moments, now.learning_rate / self.patience
        )
        state, losses = super().update(state, batch, now)
        state = state._replace(extra=(random, predictor, moments))
        return state, losses._replace(figures={"novelty": mean})


def novelty(random, predictor, inputs):
    """The predictor's error, as a share of what it would be with no prediction at all."""
    target = random(inputs)
    return norm(predictor(inputs) - target, axis=-1) / norm(target, axis=-1)
