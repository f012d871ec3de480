"""Replays of stored rollouts."""

import av

import navstress
from navstress.reports.episode_replay import list_replay_sources
from navstress.runner.replay_renderer import ReplayRenderer
from tests.support.fake_agents import LightInvariantAgent


class RaisingInDarknessAgent(LightInvariantAgent):
    def act(self, observation):
        if observation["rgb"].mean() < 60:
            raise RuntimeError("no features")
        return super().act(observation)


def test_replay_shows_the_frame_of_an_exception(tmp_path):
    settings = {"controls.trials": 1, "controls.retests": 1}
    result = navstress.run(
        agent=RaisingInDarknessAgent, attacks=["lamps-off"], episodes=1, settings=settings, out=tmp_path
    )
    row = result.attack_summaries[1]
    clean, attacked = ReplayRenderer({}).render_replay(list_replay_sources(row, row.valid_results[0])).rollouts
    assert attacked.rollout.actions == ("(exception)",)
    assert attacked.frames[0].mean() < 60 < clean.frames[0].mean()
    with av.open(navstress.replay(tmp_path, "test-000")) as video:
        assert video.streams.video[0].frames > clean.rollout.steps
