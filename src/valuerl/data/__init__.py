"""Logged decisions: tables and Minari datasets, read into the replay's own layout."""
