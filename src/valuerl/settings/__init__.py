"""The settings of a run: their names, defaults and checks."""
