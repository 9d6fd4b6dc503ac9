"""The end of a run: the last choice of its policy, the final episodes, and result.json."""

from collections.abc import Callable
from dataclasses import replace

from valuerl.evaluation.playing import Evaluator
from valuerl.evaluation.verdict import judge_run, wins_play_off
from valuerl.policy import Policy
from valuerl.runs.comparing import comparisons
from valuerl.runs.ledger import Ledger
from valuerl.seeds import Stream
from valuerl.storage.files import write_json
from valuerl.storage.logs import logged_returns

LEAST_SELECTION_STEPS = 200


def finish(ledger: Ledger, evaluator: Evaluator | None, poll: Callable[[], None]) -> None:
    s, steps, keeper = ledger.settings, ledger.steps, ledger.keeper
    if not s.eval_every:
        _keep_the_last(ledger, evaluator)
    ledger.save(replay=s.keep_replay)  # The episodes to come may fail, or never end.
    last_won = False
    if evaluator and s.keep == "recent" and keeper.facts.policy_step != steps:
        last_won = _reconsider(ledger, evaluator)
    policy, final, judgement = ledger.kept_policy(), None, {}
    if evaluator and s.final_episodes:
        final = evaluator.evaluate(policy, s.final_episodes, s.seed, Stream.FINAL)
        curve = logged_returns(ledger.folder.path)
        judgement = judge_run(evaluator, policy, final, curve, s.seed, steps, last_won)
    judgement |= comparisons(ledger.plan, policy, final, poll)
    # After the checkpoint, so that a longer run starts this log afresh.
    ledger.logs.add("final", final.rows() if final else [])
    ledger.logs.sizes()
    result = {
        "steps": steps,
        "updates": ledger.trainee.clock.updates,
        "wall_seconds": ledger.seconds,
        "stopped_early": ledger.marks.stopped_early,
        "policy_step": keeper.facts.policy_step,
        "policy_member": keeper.facts.policy_member,
        "final": final and final.to_dict(),
        **judgement,
        **({"offline": True} if s.offline else {}),
        "notes": ledger.marks.notes,
    }
    write_json(ledger.folder.result_file, result)


def _keep_the_last(ledger: Ledger, evaluator: Evaluator | None) -> None:
    s, member, policy = ledger.settings, 0, ledger.policy_of(ledger.model)
    if evaluator:
        # Picking a member should not outlast the training.
        cap = min(s.eval_max_steps, max(LEAST_SELECTION_STEPS, ledger.steps // 10))
        brief = Policy(policy.model, replace(policy.conditions, eval_max_steps=cap))
        member, policy = evaluator.best_member(brief, s.eval_episodes, s.seed)
    ledger.keeper.keep(policy.model, ledger.steps, member, [])


def _reconsider(ledger: Ledger, evaluator: Evaluator) -> bool:
    """A few episodes often favour an earlier checkpoint by luck. More decide."""
    s, kept = ledger.settings, ledger.kept_policy()
    member, last = evaluator.best_member(ledger.policy_of(ledger.model), s.eval_episodes, s.seed)
    if not wins_play_off(evaluator, last, kept, s.eval_episodes, s.seed, ledger.steps):
        return False
    returns = logged_returns(ledger.folder.path)[ledger.marks.evaluated_step]
    ledger.keeper.keep(last.model, ledger.steps, member, returns)
    ledger.save(replay=s.keep_replay)
    return True
