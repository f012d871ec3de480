"""The entry point of the `navstress` command."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence

from navstress.cli.parser import build_parser
from navstress.core.errors import NavstressError
from navstress.core.redacted_output import redact_output
lazy from navstress.cli.commands import COMMANDS

INTERNAL_ERROR_STATUS = 5
_SIGNAL_RETRY_SECONDS = 0.01


def _raise_interrupt(signal_number: int, _frame: object) -> None:
    raise KeyboardInterrupt(signal_number)


def _get_signal_number(interrupt: BaseException) -> int:
    return interrupt.args[0] if interrupt.args else signal.SIGINT


@contextlib.contextmanager
def _handle_stop_signals() -> Iterator[None]:
    """Makes SIGTERM raise `KeyboardInterrupt`, as SIGINT does.

    Python discards an exception in a weakref callback or a finalizer, so a signal that arrives in one is sent again.
    """
    timers: list[threading.Timer] = []
    previous_hook = sys.unraisablehook

    def retry_signal(unraisable: sys.UnraisableHookArgs) -> None:
        if not isinstance(unraisable.exc_value, KeyboardInterrupt):
            previous_hook(unraisable)
            return
        arguments = (threading.main_thread().ident, _get_signal_number(unraisable.exc_value))
        timers.append(threading.Timer(_SIGNAL_RETRY_SECONDS, signal.pthread_kill, arguments))
        timers[-1].start()

    previous_handler = signal.signal(signal.SIGTERM, _raise_interrupt)
    sys.unraisablehook = retry_signal
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()
        sys.unraisablehook = previous_hook
        signal.signal(signal.SIGTERM, previous_handler)


@redact_output()
def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command.

    Args:
        arguments: The command line without the program's name. The default is `sys.argv[1:]`.

    Returns:
        The exit status, which is 128 plus the signal's number after an interrupt or a broken pipe.
    """
    args = build_parser().parse_args(arguments)
    try:
        with _handle_stop_signals():
            return COMMANDS[args.command](args)
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (NavstressError, OSError) as error:
        print(f"navstress: {error}", file=sys.stderr)
        return getattr(error, "exit_status", NavstressError.exit_status)
    except KeyboardInterrupt as interrupt:
        print(
            "navstress: stopped. Completed work is stored, and the same command resumes "
            "(add --resume for a nondeterministic agent).",
            file=sys.stderr,
        )
        return 128 + _get_signal_number(interrupt)
    except Exception, SystemExit:  # Python's own status for these may be 1, which means that a gate failed.
        traceback.print_exc()
        print("navstress: internal error. Please report it with the traceback above.", file=sys.stderr)
        return INTERNAL_ERROR_STATUS
