"""Gymnasium spaces as plain descriptions, stored with each policy."""
