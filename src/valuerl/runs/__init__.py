"""The loop of a run, from its plan to its result."""
