"""Search for settings with Optuna, and stop the trials that fall behind."""

import sys

import optuna

import valuerl


def objective(trial: optuna.Trial, steps: int) -> float:
    def report(evaluation: valuerl.Evaluation) -> bool:
        trial.report(evaluation.mean_return, evaluation.step)
        return trial.should_prune()

    run = valuerl.train(
        "CartPole-v1",
        steps=steps,
        seed=trial.number,
        learning_rate=trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True),
        keep_replay=False,
        callback=report,
    )
    if run.result["stopped_early"]:
        raise optuna.TrialPruned
    return run.score


if __name__ == "__main__":
    trials, steps = map(int, sys.argv[1:] or (20, 30_000))
    search = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner())
    search.optimize(lambda trial: objective(trial, steps), n_trials=trials)
    print(search.best_params)
