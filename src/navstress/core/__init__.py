"""Contracts, records, the rollout loop and secret redaction."""
