"""From settings to an agent."""

from dataclasses import replace

from valuerl.agents.actor_critics import SAC, DiscreteSAC
from valuerl.agents.agent import Agent
from valuerl.agents.models import Architecture
from valuerl.agents.q_learning import QAgent
from valuerl.agents.rules import RULES, Rule
from valuerl.networks.heads import CategoricalHead, Head, QuantileHead, ScalarHead
from valuerl.settings.resolve import Resolved
from valuerl.spaces.described import Spaces


def build_agent(settings: Resolved, spaces: Spaces, custom: type[Rule] | None = None) -> Agent:
    s = settings
    architecture = Architecture(
        family="q",
        spaces=spaces,
        hidden=s.hidden,
        head=_head(s),
        critics=s.critics,
        soft=True,
        epsilon=s.epsilon_final,
        normalize=s.normalize,
        layer_norm=s.layer_norm,
        dueling=s.dueling,
        noisy=s.noisy,
        normalize_images=s.normalize_images,
        scale_rewards=s.scale_rewards,
        center_rewards=s.center_rewards,
        learned_alpha=s.alpha == "auto",
        advantage_learning=s.advantage_learning,
    )
    if s.base == "sac":
        return SAC(s, replace(architecture, family="sac"))
    if s.base == "discrete-sac":
        return DiscreteSAC(s, replace(architecture, family="discrete-sac"))
    if custom:
        rule = custom(**s.rule_settings)
    else:
        rule = RULES[s.base](**s.model_dump(include=set(RULES[s.base].model_fields)))
    soft = rule.entropy_weight() is not None
    return QAgent(s, replace(architecture, critics=s.members, soft=soft), rule)


def _head(settings: Resolved) -> Head:
    if settings.distribution == "quantile":
        return QuantileHead(settings.atoms)
    if settings.distribution == "categorical":
        return CategoricalHead(
            settings.atoms, settings.value_min, settings.value_max, settings.value_spacing
        )
    return ScalarHead(settings.loss)
