"""The exceptions that navstress raises deliberately. Their messages are redacted, and written for the user."""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

from navstress.core.redaction import redact_text

_LIBRARY_PREFIXES = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    str(Path(__file__).parents[1]),
    "<frozen",
)


class NavstressError(Exception):
    """Base class. The command line prints the message and exits with `exit_status`."""

    exit_status = 2

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(redact_text(item) if isinstance(item, str) else item for item in arguments))


class InputError(NavstressError):
    """A name, setting, file or agent is invalid."""


class SetupError(NavstressError):
    """A required program, library or device is unavailable on this machine."""


class WorldError(NavstressError):
    """A simulator crashed or returned invalid data. The rollout is retried, and the run continues."""


class ErrorRateExceededError(NavstressError):
    """Too many rollouts ended in an error for the results to be reliable."""

    exit_status = 3


class UnknownNameError(InputError):
    """A name that is not one of the valid choices. The message lists them, and suggests the nearest.

    Args:
        kind: What the name denotes, such as `robot`.
        name: The unknown name.
        choices: The valid names.
    """

    def __init__(self, kind: str, name: object, choices: Iterable[str]) -> None:
        valid = list(choices)
        nearest = difflib.get_close_matches(str(name), valid, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        super().__init__(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(valid) or '(none)'}.")


def format_error(error: BaseException) -> str:
    """Returns the redacted message of `error`, with the type and location in user code of an unexpected one."""
    if isinstance(error, NavstressError):
        return str(error)
    if isinstance(error, SyntaxError | ModuleNotFoundError):  # their messages include the location
        return redact_text(f"{type(error).__name__}: {error}")
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_PREFIXES)]
    frame = (user_frames or frames)[-1]
    return redact_text(f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})")
