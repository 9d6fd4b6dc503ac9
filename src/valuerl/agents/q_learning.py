"""The one Q agent. Its rule says how the next state is valued."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Bool, Float

from valuerl.agents.agent import (
    Acted,
    Agent,
    AgentState,
    Appraisal,
    Exploration,
    Lesson,
    Losses,
    act_discretely,
    of_action,
    steps_left_loss,
)
from valuerl.agents.models import Mask, Model, QModel, Valuation
from valuerl.agents.rules import Rule, Values
from valuerl.arrays import Array, Observation
from valuerl.equations import double_value, mask_illegal, munchausen_bonus, narrowed
from valuerl.errors import UsageError
from valuerl.networks.heads import Target
from valuerl.networks.layers import noise_size, perturb
from valuerl.networks.network import Network
from valuerl.replay.ring import Batch

Outputs = Float[Array, "members actions atoms"]
# All that the networks say of one state: the online outputs, the target outputs, the legal actions.
State = tuple[Outputs, Outputs, Bool[Array, " actions"] | None]


@dataclass(frozen=True)
class QAgent(Agent):
    rule: Rule

    @property
    def initial_alpha(self) -> float:
        return self.rule.entropy_weight() or 1.0

    @property
    def fixed_alpha(self) -> float:
        return self.rule.entropy_weight() or 0.0

    def learning_noise_size(self, model: Model) -> int:
        return 2 * noise_size(model.critics)

    def actors(self, model: Model) -> list[Model]:
        if self.settings.acting == "mean":
            return [model]
        return [model.member(index) for index in range(len(model.critics))]

    def act(self, model: QModel, observation: Observation, mask: Mask, how: Exploration) -> Acted:
        return act_discretely(model, observation, mask, how, self.settings.behavior == "boltzmann")

    def loss(
        self,
        model: QModel,
        targets: tuple[Network, ...],
        batch: Batch | Lesson,
        weights: Float[Array, " batch"],
        noise: Float[Array, " n"],
    ) -> Losses:
        members, targets = perturb((model.critics, stop_gradient(targets)), noise)

        now, estimate, _ = self._evaluate(model, members, targets, batch.observation, batch.mask)
        if isinstance(batch, Lesson):
            outcome: Any = batch.target.centred, None, None
        else:
            following = batch.next_observation, batch.next_mask
            after = stop_gradient(self._evaluate(model, members, targets, *following)[0])
            outcome = batch.reward, batch.discount, after
        each = [
            jax.vmap(partial(self._member_loss, i))(now, batch.action, *outcome)
            for i in range(len(members))
        ]
        loss, q, errors = (sum(terms) for terms in zip(*each, strict=True))
        loss += self.unreported(model, steps_left_loss(model, estimate, batch))
        q = model.uncentred(estimate._replace(centred=q / len(each)))
        return Losses((weights * loss).mean(), q.mean(), errors / len(each))

    def appraise(
        self, state: AgentState, observation: Observation, mask: Mask, action: Array, noise: Array
    ) -> Appraisal:
        model: Any = state.model
        now, _, estimate = self._evaluate(model, model.critics, state.targets, observation, mask)

        def of_one(now: State, action: Array) -> tuple[Array, Array, Array]:
            q = self._values(0, now)
            chosen = double_value(q.online, q.target)
            return self._scalar("value", q), chosen, of_action(q.target, action)

        value, chosen, taken = jax.vmap(of_one)(now, action)
        return Appraisal(estimate._replace(centred=value), chosen, taken)

    def _evaluate(
        self,
        model: QModel,
        members: tuple[Network, ...],
        targets: tuple[Network, ...],
        observation: Observation,
        mask: Mask,
    ) -> tuple[State, Valuation, Valuation]:
        """Also returns the first member's online and target estimates.

        The compiler drops the passes that the rule doesn't read, and all members share the rest.
        """
        inputs = model.inputs(observation)
        online, target = (
            [model.outputs(network, inputs) for network in networks]
            for networks in (members, targets)
        )
        stacks = [jnp.stack([one.centred for one in each], 1) for each in (online, target)]
        return (stacks[0], stacks[1], model.legal(mask)), online[0], target[0]

    def _member_loss(
        self,
        member: int,
        now: State,
        action: Array,
        reward: Array,
        discount: Array,
        after: State | None,
    ) -> tuple[Float[Array, ""], Float[Array, ""], Float[Array, ""]]:
        """One member's loss, Q-value and error. With no state after, the reward is the target."""
        head, q = self.architecture.head, self._values(member, now)
        if self.settings.munchausen:
            bonus = munchausen_bonus(of_action(q.target, action), self.rule.value(q))
            reward += self.settings.munchausen * stop_gradient(bonus)
        if after is None:
            target = Target(reward, 0.0, 0.0, None, None)
        else:
            target = self._target(member, reward, discount, after)
        taken = of_action(now[0][member], action)
        loss, error = head.loss(taken, target)
        value = of_action(narrowed(q.online, self.settings.advantage_learning), action)
        return loss + self._scalar("extra_loss", q, action), value, error

    def _target(self, member: int, reward: Array, discount: Array, after: State) -> Target:
        q = self._values(member, after)

        def value(targets: Float[Array, "members actions"]) -> Float[Array, ""]:
            return self._scalar("value", q._replace(target=targets[member], targets=targets))

        successors = after[1].reshape(q.targets.size, -1)
        if self.architecture.head.atoms == 1:
            return Target(reward, discount, value(q.targets), successors, None)
        # ∂V/∂Q⁻ is how much the rule draws on each action of each member: one-hot for a max, the
        # softmax for a soft value. So every rule has a distributional form, with no code for it.
        v, slopes = jax.value_and_grad(value)(q.targets)
        slopes = jnp.where(q.legal[None], slopes.clip(0) + 1e-12, 0).ravel()
        return Target(reward, discount, v, successors, slopes / slopes.sum())

    def _values(self, member: int, state: State) -> Values:
        *outputs, legal = state
        online, targets = (
            mask_illegal(self.architecture.head.mean(x), None if legal is None else legal[None])
            for x in outputs
        )
        peers = stop_gradient(jnp.concatenate([online[:member], online[member + 1 :]]))
        legal = jnp.ones(online.shape[1], bool) if legal is None else legal
        return Values(online[member], targets[member], peers, targets, legal)

    def _scalar(self, method: str, *arguments: object) -> Float[Array, ""]:
        """Call the rule. An array in place of a number would broadcast into a wrong loss."""
        result = getattr(self.rule, method)(*arguments)
        if result is None or jnp.ndim(result):
            got = None if result is None else f"shape {jnp.shape(result)}"
            name = type(self.rule).__name__
            raise UsageError(f"{name}.{method} must return one number for one state, not {got}.")
        return result
