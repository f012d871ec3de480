import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from navstress.agents.endpoint.reply_parser import ReplyParser
from navstress.core.robot import HABITAT_2022, STRETCH

parse_reply = ReplyParser(HABITAT_2022.actions)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (" Forward.", ["forward"]),
        ("MOVE_FORWARD", ["forward"]),
        ("MoveAhead", ["forward"]),
        ("**look_down**", ["look_down"]),
        ("The next action is move forward 75 cm.", [{"forward_m": 0.75}]),
        ("The next action is turn right 45 degree.", [{"turn_deg": -45}]),
        ("I think I should stop because I have finished the instruction.", ["stop"]),
        ("Turn 15° to the left, then go forward by 0.5m", [{"turn_deg": 15}, {"forward_m": 0.5}]),
        ("forward 50 cm left 30 deg", [{"forward_m": 0.5}, {"turn_deg": 30}]),
        ("move backward 0.25 meters", [{"forward_m": -0.25}]),
        ("forward left forward right", ["forward", "left", "forward", "right"]),
        ("1. left\n2. forward", ["left", "forward"]),
        ("↑↑←STOP", ["forward", "forward", "left", "stop"]),
        ("The door is on the left, so I will not stop.\n**Action:** right", ["right"]),
        ("Action:\nleft\nReason: a wall is ahead", ["left"]),
        ("A wall is ahead. Turn left to find the door.", ["left"]),
        ("Right. The sofa is not on the left.", ["right"]),
        ('<think>{"action": "stop"}? No.</think>forward', ["forward"]),
        ("Not left. <answer>turn right</answer>", ["right"]),
        ('```json\n{"reason": "do not stop", "action": "turn_left"}\n```', ["left"]),
        ('{"actions": ["left", {"forward_m": 0.5}, "stop"]}', ["left", {"forward_m": 0.5}, "stop"]),
        ('The bed is at [10, 20]. {"waypoints": [[0.5, 0]]}', [{"waypoints": [[0.5, 0]]}]),
        ('{"action": "stop", "forward_m": 0, "turn_deg": 0}', ["stop"]),
        ('{"forward_m": 0, "stop": true}', ["stop"]),
        ('{"action": "STOP", "done": true}', ["stop"]),
        ('{"forward_m": 0, "turn_deg": 0}', [{"forward_m": 0}]),
        ('{"action": "left", "forward_m": null, "turn_deg": 15}', [{"turn_deg": 15}]),
        ('{"action": "move", "forward_m": 1, "turn_deg": -5}', [{"forward_m": 1, "turn_deg": -5}]),
        ('Options: ["left", "right"]\nAction: forward', ["forward"]),
        ('I could send {"action": "left"}.\nAction: forward', ["forward"]),
        ('Actions:\n[\n"left",\n"forward"\n]\nThe door is there.', ["left", "forward"]),
        ("Your last actions: left, left.\nI will move forward.", ["forward"]),
    ],
)
def test_parses_reply(reply, expected):
    assert parse_reply(reply) == expected


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "Do not stop.",
        "The chair is on the left.",
        "left or right",
        "Should I stop?",
        "Left. It is unclear. Right.",
        "forward 3",
        "forward -1 m",
        "left 2 m",
        "forward 30 degrees",
        "<think>The next action is stop",
        '{"action": "forward", "distance": 2}',
        '{"action": 1}',
        '{"action": "forward", "value": 75}',
        '{"action": "right", "turn_deg": 30}',
        '{"action": "stop", "forward_m": 0.5}',
        '{"forward_m": 0.5, "stop": true}',
        'The options are ["left", "right"]. It is unclear.',
        "Previous action: left",
        "left/right",
        "stop, forward, left, right, look_up, look_down",
        '{"action": "fly", "alternatives": ["left"]}',
        '{"options": ["left", "right"], "action": "sto',
        "[" * 5000,
    ],
    ids=lambda reply: reply[:40],
)
def test_ambiguous_reply_is_unparsable(reply):
    assert parse_reply(reply) is None


@given(st.lists(st.sampled_from(STRETCH.actions), min_size=1, max_size=6))
def test_action_names_round_trip(names):
    parse = ReplyParser(STRETCH.actions)
    assert parse(", ".join(names)) == parse(json.dumps({"actions": names})) == names


@given(st.lists(st.sampled_from(["left", "forward", "5", " ", "m", "cm", ".", "-", "{", "[", '"', "]"]) | st.text()))
def test_arbitrary_text_never_raises(pieces):
    actions = parse_reply("".join(pieces))
    assert actions is None or all(isinstance(action, str | dict) for action in actions)
