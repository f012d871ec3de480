"""Trains `policy` and `policy-rl`."""
