"""The methods, published results and claims of *Shedding Light on VLN Robustness* (arXiv 2511.13132)."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

AGENT_TASK_PAIRS = [*itertools.product(("policy", "policy-rl"), ("objectnav", "fetch", "roomvisit"))]
"""The counterparts of the paper's SPOC and FLaRe, with its tasks, in the order of the published values below."""


class Method(NamedTuple):
    """An attack, with the settings that differ from its defaults."""

    attack: str
    overrides: Mapping[str, Any] = {}


class PublishedTable(NamedTuple):
    """A table of the paper.

    Attributes:
        title: What it compares.
        rows: Each label's method, and its published attack success rates (ASR) in percent. These follow the order of
            `AGENT_TASK_PAIRS`, and may cover only the first pairs.
    """

    title: str
    rows: dict[str, tuple[Method, tuple[float, ...]]]


RANDOM_INTENSITY = Method("random-light")
TEXTURE_GA = Method("texture-ga")
SILA = Method("sila")
DILA = Method("dila")
SWEEP = Method("sweep")
LAMPS_OFF = Method("lamps-off")
"""Not in the paper. It shows what darkness does without any switching."""
FINAL_STEP_LOSS = Method("sila", {"loss": "final"})
UNWEIGHTED_LOSS = Method("sila", {"loss": "unweighted"})
RANDOM_TRIGGER = Method("dila", {"trigger": "random"})
SWITCH_LIMIT_METHODS = {limit: Method("dila", {"max_switches": limit}) for limit in (1, 2, 3)}


def _make_sila_method(high: float, step: float) -> Method:
    return Method("sila", {"high": high, "step": step})


_SILA_ASR = (60.38, 100, 52.44, 47.27, 68.81, 57.48)
_DILA_ASR = (96.23, 100, 70.73, 52.73, 93.58, 74.80)
_TABLE_III_ASR = (54.29, 57.58, 55.56, 50.94, 60.38, 58.25, 50.94, 56.73, 58.10)

TABLES = {
    "I": PublishedTable(
        "the attacks",
        {
            "No attack": (Method("clean"), ()),
            "Random intensity": (RANDOM_INTENSITY, (23.23, 75, 23.75, 12.20, 17.27, 15.08)),
            "Texture-GA": (TEXTURE_GA, (54.90, 87.50, 50.62, 37.57, 53.98, 45.53)),
            "SILA": (SILA, _SILA_ASR),
            "SILA and DILA": (DILA, _DILA_ASR),
            "Lamps off": (LAMPS_OFF, ()),
        },
    ),
    "II": PublishedTable(
        "SILA's loss and DILA's trigger",
        {
            "Final step": (FINAL_STEP_LOSS, (56.44, 100, 51.28, 46.71, 66.99, 55.38)),
            "Unweighted": (UNWEIGHTED_LOSS, (57.94, 100, 47.50, 44.44, 64.42, 54.55)),
            "Weighted": (SILA, _SILA_ASR),
            "Random trigger": (RANDOM_TRIGGER, (85.85, 100, 69.51, 47.88, 74.31, 70.08)),
            "Lookahead": (DILA, _DILA_ASR),
        },
    ),
    "III": PublishedTable(
        "SILA's bounds and step",
        {
            f"0 to {high:g}, by {step:g}": (_make_sila_method(high, step), (asr,))
            for (high, step), asr in zip(itertools.product((1, 1.5, 2), (0.01, 0.05, 0.1)), _TABLE_III_ASR, strict=True)
        },
    ),
    "IV": PublishedTable(
        "DILA's switches",
        {
            "1": (SWITCH_LIMIT_METHODS[1], (63.21, 100, 60.98, 48.48, 84.40, 68.50)),
            "2": (SWITCH_LIMIT_METHODS[2], (63.21, 100, 62.20, 47.27, 84.40, 70.08)),
            "3": (SWITCH_LIMIT_METHODS[3], (65.09, 100, 63.41, 47.88, 89.91, 70.08)),
            "Unlimited": (DILA, _DILA_ASR),
        },
    ),
}

EPISODE_LENGTHS = {
    "No attack": (115.35, 344.66, 304.07, 104.07, 236.79, 196.43),
    "Random intensity": (129.12, 371.63, 309.49, 121.65, 260.38, 186.70),
    "Texture-GA": (137.04, 386.72, 327.44, 149.62, 311.46, 192.95),
    "SILA": (131.07, 367.97, 345.50, 153.86, 327.21, 181.16),
    "SILA and DILA": (234.27, 367.97, 369.99, 185.84, 409.84, 187.89),
}
"""Table I's mean episode lengths in steps, in the order of `AGENT_TASK_PAIRS`."""

CLAIMS = {
    "Texture-GA beats a random intensity": (TEXTURE_GA, RANDOM_INTENSITY),
    "SILA beats a random intensity": (SILA, RANDOM_INTENSITY),
    "SILA beats Texture-GA": (SILA, TEXTURE_GA),
    "DILA adds to SILA": (DILA, SILA),
    "Switching beats lamps off throughout": (DILA, LAMPS_OFF),
    "The weighted loss beats the final step's": (SILA, FINAL_STEP_LOSS),
    "The weighted loss beats the unweighted": (SILA, UNWEIGHTED_LOSS),
    "The lookahead beats a random trigger": (DILA, RANDOM_TRIGGER),
    "A step of 0.05 beats 0.01": (SILA, _make_sila_method(1.5, 0.01)),
    "A step of 0.05 beats 0.1": (SILA, _make_sila_method(1.5, 0.1)),
    "A bound of 1.5 beats 1": (SILA, _make_sila_method(1, 0.05)),
    "A bound of 1.5 beats 2": (SILA, _make_sila_method(2, 0.05)),
    "Three switches beat one": (SWITCH_LIMIT_METHODS[3], SWITCH_LIMIT_METHODS[1]),
    "Unlimited switches beat three": (DILA, SWITCH_LIMIT_METHODS[3]),
}
"""Each claim states that the first method has a higher ASR than the second."""
NORMAL_LEVELS = (0.5, 1.5)
"""The light levels assumed for the paper's "normal range", within which its success varies by about ten points."""
