"""The hook that prepares an attack for each episode."""

import navstress

ATTACK = """
from navstress import BoundedAttack, Proposal
from navstress.attacks.base import PreparationError

class Prepared(BoundedAttack):
    level: float = 1.0

    def prepare(self, context, episode):
        if episode.number == 1:
            raise PreparationError("no target")
        return self.model_copy(update={"level": 0.0})

    def search(self, rng):
        yield Proposal([self.make_constant_conditions(self.level)])
"""


def test_prepared_attack_replaces_the_original(tmp_path):
    (tmp_path / "prepared.py").write_text(ATTACK)
    result = navstress.run(
        agent="tests.support.fake_agents:BrightnessBandAgent",
        attacks=[f"{tmp_path}/prepared.py:Prepared"],
        episodes=2,
        settings={"controls.trials": 1, "controls.retests": 1},
        workers=0,
        out=tmp_path / "run",
    )
    assert [(episode["light_level"], episode["error"]) for episode in result.episodes[2:]] == [
        (0, None),
        (None, "no target"),
    ]
