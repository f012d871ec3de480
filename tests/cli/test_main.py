"""Tests the entry point's handling of signals."""

import signal
import sys
import time
import weakref

import pytest

from navstress.cli.commands import COMMANDS


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_in_weakref_callback_stops_command(navstress_command, monkeypatch, signal_number):
    def run_command(_):
        weakref.finalize(set(), signal.raise_signal, signal_number)
        time.sleep(5)
        return 0

    monkeypatch.setitem(COMMANDS, "doctor", run_command)
    handlers = sys.unraisablehook, signal.getsignal(signal.SIGTERM)
    status, _, stderr = navstress_command("doctor")
    assert (status, "stopped" in stderr) == (128 + signal_number, True)
    assert (sys.unraisablehook, signal.getsignal(signal.SIGTERM)) == handlers
