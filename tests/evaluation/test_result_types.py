"""The dictionaries of a run have exactly the keys that their types declare."""

from dataclasses import replace

import pytest
from pydantic import TypeAdapter

import navstress
from navstress.core.everyday_records import RoomLight
from navstress.core.records import Conditions
from navstress.core.search_rules import EnvelopeSample
from navstress.evaluation.episode_result import TrialCounts
from navstress.evaluation.result_types import EpisodeDetails, RowSummary
from tests.support.result_builders import make_episode_result, write_run


@pytest.mark.parametrize(("attribute", "dictionary_type"), [("rows", RowSummary), ("episodes", EpisodeDetails)])
def test_results_match_declared_types(tmp_path, attribute, dictionary_type):
    result = replace(
        make_episode_result(0, find_wins=0),
        sham_wins=5,
        confirmation=TrialCounts(5, 5, 0),
        has_identical_trials=True,
        exceptions=(("At light level 0", "ValueError", 1),),
        retries=(("At light level 0", 1),),
        failing_levels=(("hall", 0.5), ("", 0.25), ("", 1.5)),
        light_survey=(RoomLight("hall", {"hall": 100.0}),),
        illuminance_lux=50.0,
        samples=(EnvelopeSample(Conditions(0.5), False),),
        usage={"model_calls": 3.0},
    )
    entries = getattr(navstress.load(write_run(tmp_path, [result])), attribute)
    assert TypeAdapter(list[dictionary_type]).validate_python(entries, strict=True) == entries
    assert entries[-1].keys() == dictionary_type.__required_keys__ | dictionary_type.__optional_keys__
