"""Rounds of acting, storing and learning."""
