"""Waits for conditions that another process brings about."""

import time


def wait_until(condition, timeout=90):
    """Polls `condition` until it is true, and fails the test after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {timeout} s."
        time.sleep(0.05)
