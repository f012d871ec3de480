"""A client for a server that takes multipart HTTP posts and keeps the episode's state, as StreamVLN's does.

navstress run --agent examples/streamvln_client.py:StreamVlnClient --set agent.url=http://127.0.0.1:5801/eval_vln \
    --task route --attack lamps-off --episodes 2

To try it without the model, start `python -m benchmarks.fixtures.mock_endpoint --port 5801`. StreamVLN's
`http_realworld_server.py` hard-codes its instruction: change that line to `instruction = data["instruction"]`.
"""

import io
import json

import requests
from PIL import Image


class StreamVlnClient:
    """Posts one frame, and executes the up to four actions that the server returns."""

    name = "streamvln"
    robot = "streamvln"
    sensors = ("rgb",)
    actions = ("stop", "forward", "left", "right")
    fork = "replay"  # The server holds the state, so a fork resets it and posts the earlier frames again.
    concurrent_rollouts = 1  # It holds only one episode.

    def __init__(self, url, timeout=150):
        self.url = url
        self.timeout = timeout
        self.session = requests.Session()

    def reset(self, instruction, seed):
        self.instruction = instruction
        self.is_first_step = True

    def act(self, observation):
        image = io.BytesIO()
        Image.fromarray(observation["rgb"][..., ::-1]).save(image, "jpeg")  # The server expects BGR.
        response = self.session.post(
            self.url,
            files={"image": ("rgb_image", image.getvalue(), "image/jpeg")},
            data={"json": json.dumps({"reset": self.is_first_step, "instruction": self.instruction})},
            timeout=self.timeout,
        )
        response.raise_for_status()  # After a 429 or 5xx, navstress repeats the whole rollout.
        self.is_first_step = False
        self.step_annotations = {"reply": response.text}
        return response.json()["action"]
