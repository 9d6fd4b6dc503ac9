"""Q-learning from a replay, with all its parts. A subclass says how the next state is valued."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Bool, Float

from valuerl.agents.algorithm import Condition
from valuerl.agents.learning import Lesson, Losses, Now, State, of_action
from valuerl.agents.models import Valuation
from valuerl.agents.q_learning import QLearning, QModel
from valuerl.agents.traces import Appraisal, steps_left_loss, traced_targets
from valuerl.arrays import Array, Mask, Observation
from valuerl.equations import double_value, mask_illegal, munchausen_bonus, narrowed
from valuerl.errors import UsageError
from valuerl.networks.heads import CategoricalHead, Head, QuantileHead, ScalarHead, Target
from valuerl.networks.layers import noise_size, perturb
from valuerl.networks.network import Network
from valuerl.replay.windows import Batch, Window
from valuerl.settings.recipes import Recipe
from valuerl.settings.schema import Real, Share, Size, setting

Outputs = Float[Array, "members actions atoms"]
# All that the networks say of one state: the online outputs, the target outputs, the legal actions.
# Factored actions have all three for each part.
Said = tuple[Outputs, Outputs, Bool[Array, " actions"] | None]
FEW = 256  # Combinations that can all be tried often. Shared values would only hide a rare prize.
_perturb = jax.jit(perturb)


class Values(NamedTuple):
    """The Q-values of one state. Illegal actions hold −1e20, so max and softmax ignore them."""

    online: Float[Array, " actions"]  # From the network that is learning.
    target: Float[Array, " actions"]  # From its target network.
    peers: Float[Array, "members-1 actions"]  # From the other members' online networks.
    targets: Float[Array, "members actions"]  # From every member's target network.
    legal: Bool[Array, " actions"]


class Rule(QLearning):
    """Subclass this to write a variant of Q-learning. A field `members` makes it an ensemble."""

    noisy: bool = setting(False, "Noisy dense layers, with factorised Gaussian noise.")
    share_parts: bool = setting(
        False, "A combination's value is the sum of its parts' values, and a term of its own."
    )
    munchausen: Share = setting(0.0, "Weight of the Munchausen bonus; 0 for none.")
    advantage_learning: Share = setting(
        0.0, "Widens the gaps between actions inside the network; 0 for none.", lt=1
    )
    distribution: Literal["none", "quantile", "categorical"] = setting(
        "none", "Learn the distribution of the return, not only its mean."
    )
    atoms: Size = setting(51, "Quantiles or categories in it.", ge=2, le=1000)
    value_min: Real = setting(
        -10.0, "The lowest categorical atom. Default: −10, or −5,000 with unclipped rewards."
    )
    value_max: Real = setting(10.0, "The highest categorical atom. Default: 10 or 5,000.")
    value_spacing: Literal["even", "log"] = setting(
        "even", "Of the atoms. Default: log for the wide default bounds, or else even."
    )
    acting: Literal["turns", "mean"] = setting(
        "turns", "Members act a round each in turn, or together by their mean Q."
    )

    values_the_best: ClassVar[bool] = False  # Then widening the gaps leaves V(s) as it is.

    @abstractmethod
    def value(self, q: Values) -> Float[Array, ""]:
        """V(s′), in the target r + d · V(s′). No gradient flows through it."""

    def extra_loss(self, q: Values, action: Array) -> Float[Array, ""] | float:
        """Added to the TD loss of the state s. Gradients flow through `q.online` alone."""
        return 0.0

    def entropy_weight(self) -> float | None:
        """α, if the values are those of the soft policy softmax(Q/α)."""
        return None

    def implied(self, chosen: Collection[str]) -> Recipe:
        bounded = self.settings.clip_rewards or "value_min" in chosen or "value_max" in chosen
        any_scale = {"value_min": -5_000, "value_max": 5_000, "value_spacing": "log"}
        return super().implied(chosen) | ({} if bounded else any_scale)

    def conditions(self) -> Iterator[Condition]:
        scalar, categorical = self.distribution == "none", self.distribution == "categorical"
        # A traced return is one number for each step, worked out ahead of the updates.
        plain = scalar and not self.munchausen and not self.has_members
        yield "trace", plain, "with one member, and without munchausen or a distribution"
        yield from super().conditions()
        yield "advantage_learning", self.keeps_centre, "with a trace above 0"
        owner = next(cls for cls in type(self).__mro__ if "value" in vars(cls))
        widens = vars(owner).get("values_the_best", False) and not self.spaces.actions.masked
        yield "advantage_learning", widens, "to dqn and ddqn, without action masks"
        yield "scale_rewards", not categorical, "without a categorical head's fixed atoms"
        yield "loss", scalar, "without a distribution, which has its own loss"
        actions = self.spaces.choices
        are_many = len(actions.sizes) > 1 and not actions.factored and actions.size > FEW
        yield (
            "share_parts",
            are_many and scalar,
            f"to over {FEW} joint values, with no distribution",
        )
        yield "atoms", not scalar, "with a distribution"
        yield "value_min value_max value_spacing", categorical, "with distribution categorical"
        yield (
            "acting",
            self.settings.memory != "gru",
            "without gru, whose members act by their mean",
        )
        yield "acting", hasattr(self, "members"), "to mutual-ddqn and other rules with members"

    def faults(self) -> Iterator[str]:
        if self.value_min >= self.value_max:
            yield "value_min must be below value_max."
        if not isinstance(self._members, int) or not 1 <= self._members <= 32:
            yield f"members must be a whole number from 1 to 32, not {self._members!r}."

    def architecture_parts(self) -> dict[str, Any]:
        soft = self.entropy_weight() is not None
        parts = {"head": self._head, "critics": self._members, "soft": soft}
        return super().architecture_parts() | parts

    @property
    def _members(self) -> int:
        return getattr(self, "members", 1)

    @property
    def _head(self) -> Head:
        if self.distribution == "quantile":
            return QuantileHead(self.atoms)
        if self.distribution == "categorical":
            return CategoricalHead(self.atoms, self.value_min, self.value_max, self.value_spacing)
        return ScalarHead(self.settings.loss)

    @property
    def first_alpha(self) -> float:
        return self.entropy_weight() or 1.0

    @property
    def fixed_alpha(self) -> float:
        return self.entropy_weight() or 0.0

    @property
    def has_members(self) -> bool:
        return self._members != 1

    @property
    def can_factor(self) -> bool:
        return self.distribution == "none"

    @property
    def can_pad(self) -> bool:
        return super().can_pad and not self.noisy  # Its noise goes by the number of outputs.

    @property
    def keeps_centre(self) -> bool:
        return self.settings.trace > 0

    @property
    def has_huber_loss(self) -> bool:
        return super().has_huber_loss or self.distribution == "quantile"

    def acting_model(self, model: QModel, round_number: int, rng: np.random.Generator) -> QModel:
        # A member that sat out a round would have missed its steps.
        if self.has_members and self.acting == "turns" and self.settings.memory != "gru":
            model = model.members()[round_number % self._members]
        if self.noisy:
            return _perturb(model, rng.standard_normal(noise_size(model), np.float32))
        return model

    def noise_size(self, model: QModel) -> int:
        return 2 * noise_size(model.critics)

    def loss(self, state: State, batch: Batch | Lesson, now: Now) -> Losses:
        model = state.model
        members, targets = perturb((model.critics, stop_gradient(state.targets)), now.noise)
        said, estimate, _ = self._ask(model, members, targets, batch.observation, batch.mask)
        if isinstance(batch, Lesson):
            outcome: Any = batch.target.centred, None, None
        else:
            following = batch.next_observation, batch.next_mask
            after = stop_gradient(self._ask(model, members, targets, *following)[0])
            outcome = batch.reward, batch.discount, after
        each = [
            jax.vmap(partial(self._member_loss, i))(said, batch.action, *outcome)
            for i in range(len(members))
        ]
        td, q, errors = (sum(terms) for terms in zip(*each, strict=True))
        q = model.uncentred(estimate._replace(centred=q / len(each)))
        return Losses(td, q, errors / len(each), steps_left_loss(model, estimate, batch))

    def returns(self, state: State, window: Window, now: Now) -> Valuation:
        model = state.model
        # At tau 1 they are equal, and the compiler then makes one pass of the two.
        targets = model.critics if self.settings.tau == 1 else state.targets

        def of_one(said: Said, action: Array) -> tuple[Array, Array, Array]:
            q = self._values(0, said)
            chosen = double_value(q.online, q.target)
            return self._scalar("value", q), chosen, of_action(q.target, action)

        def appraise(observation: Observation, mask: Mask, action: Array) -> Appraisal:
            said, _, estimate = self._ask(model, model.critics, targets, observation, mask)
            value, chosen, taken = jax.vmap(partial(self._over_parts, of_one))(said, action)
            return Appraisal(estimate._replace(centred=value), chosen, taken)

        trace = self.settings.trace, now.trace_tolerance, self.advantage_learning
        return traced_targets(model, window, window.at_states(appraise), *trace)

    def _ask(
        self,
        model: QModel,
        members: tuple[Network, ...],
        targets: tuple[Network, ...],
        observation: Observation,
        mask: Mask,
    ) -> tuple[Said, Valuation, Valuation]:
        """Also returns the first member's online and target estimates.

        The compiler drops the passes that the rule doesn't read, and all members share the rest.
        """
        inputs = model.inputs(observation)
        online, target = (
            [model.outputs(network, inputs) for network in networks]
            for networks in (members, targets)
        )
        stacks = [jnp.stack([one.centred for one in each], -3) for each in (online, target)]
        if (legal := model.legal(mask)) is not None:
            legal = jnp.broadcast_to(legal, online[0].centred.shape[:-1])
        return (stacks[0], stacks[1], legal), online[0], target[0]

    def _over_parts(self, function: Callable[..., Any], *of_one_state: Any) -> Any:
        """The rule sees each part of a factored action alone, and its answers add up."""
        if not self.spaces.choices.factored:
            return function(*of_one_state)
        return jax.tree.map(lambda x: x.sum(0), jax.vmap(function)(*of_one_state))

    def _member_loss(
        self,
        member: int,
        said: Said,
        action: Array,
        reward: Array,
        discount: Array,
        after: Said | None,
    ) -> tuple[Float[Array, ""], Float[Array, ""], Float[Array, ""]]:
        """One member's loss, Q-value and error. With no state after, the reward is the target."""

        def of_part(said: Said, action: Array) -> tuple[Any, ...]:
            q = self._values(member, said)
            bonus = self.munchausen and munchausen_bonus(of_action(q.target, action), self.value(q))
            value = of_action(narrowed(q.online, self.advantage_learning), action)
            extra = self._scalar("extra_loss", q, action)
            return of_action(said[0][member], action), value, extra, bonus

        outputs, value, extra, bonus = self._over_parts(of_part, said, action)
        if self.munchausen:
            reward += self.munchausen * stop_gradient(bonus)
        if after is None:
            target = Target(reward, 0.0, 0.0, None, None)
        elif self._head.atoms == 1:
            v = self._over_parts(lambda x: self._scalar("value", self._values(member, x)), after)
            target = Target(reward, discount, v, None, None)
        else:
            target = self._distribution(member, reward, discount, after)
        loss, error = self._head.loss(outputs, target)
        return loss + extra, value, error

    def _distribution(self, member: int, reward: Array, discount: Array, after: Said) -> Target:
        q = self._values(member, after)

        def value(targets: Float[Array, "members actions"]) -> Float[Array, ""]:
            return self._scalar("value", q._replace(target=targets[member], targets=targets))

        successors = after[1].reshape(q.targets.size, -1)
        # ∂V/∂Q⁻ is how much the rule draws on each action of each member: one-hot for a max, the
        # softmax for a soft value. So every rule has a distributional form, with no code for it.
        v, slopes = jax.value_and_grad(value)(q.targets)
        slopes = jnp.where(q.legal[None], slopes.clip(0) + 1e-12, 0).ravel()
        return Target(reward, discount, v, successors, slopes / slopes.sum())

    def _values(self, member: int, said: Said) -> Values:
        *outputs, legal = said
        online, targets = (
            mask_illegal(self._head.mean(x), None if legal is None else legal[None])
            for x in outputs
        )
        peers = stop_gradient(jnp.concatenate([online[:member], online[member + 1 :]]))
        legal = jnp.ones(online.shape[1], bool) if legal is None else legal
        return Values(online[member], targets[member], peers, targets, legal)

    def _scalar(self, method: str, *arguments: object) -> Float[Array, ""]:
        """Call the rule. An array in place of a number would broadcast into a wrong loss."""
        result = getattr(self, method)(*arguments)
        if result is None or jnp.ndim(result):
            got = None if result is None else f"shape {jnp.shape(result)}"
            name = type(self).__name__
            raise UsageError(f"{name}.{method} must return one number for one state, not {got}.")
        return result
