"""Runs on disk: training, resuming, evaluating and loading."""
