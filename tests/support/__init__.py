"""Fakes, builders and fixtures that tests share."""
