"""Which settings a log, or the lack of an environment, leaves without effect."""

from collections.abc import Iterator

from valuerl.settings.schema import Resolved

OF_NEW_STEPS = (
    "num_envs overlap short_start warmup_steps steps_per_update replay_size favor_recent steps_cap "
    "data_share behavior epsilon_final tie_temperature temperature_start temperature_final "
    "exploration_steps exploration_noise"
)
OF_AN_ENVIRONMENT = (
    "simulator env_kwargs wrappers env_workers track eval_every eval_episodes final_episodes "
    "eval_epsilon eval_max_steps keep stop_score"
)


def log_conditions(
    s: Resolved, has_env: bool, steps_in_python: bool, has_replay: bool
) -> Iterator[tuple[str, bool, str]]:
    yield "data", has_replay, "to algorithms with a replay"
    yield "offline columns ignore decimal action_kind holdout data_share", bool(s.data), "with data"
    yield "action_kind holdout", not has_env, "without an environment"
    yield OF_NEW_STEPS, not s.offline, "with new steps, and not to a log alone"
    yield OF_AN_ENVIRONMENT, has_env, "with an environment"
    yield "track", steps_in_python, "to environments that step in Python"
