"""Send each evaluation to Weights & Biases."""

import sys

import wandb

import valuerl

with wandb.init(project="valuerl") as tracker:

    def log(evaluation: valuerl.Evaluation) -> None:
        figures = {"return": evaluation.mean_return, "q_bias": evaluation.q_bias}
        tracker.log(figures, step=evaluation.step)

    steps = int(sys.argv[1]) if sys.argv[1:] else 50_000
    run = valuerl.train("CartPole-v1", steps=steps, callback=log)
    tracker.config.update(run.settings)
    tracker.summary["score"] = run.score
