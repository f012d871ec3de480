"""Runs habitat-lab's 2022 challenge environment as a reference for the Habitat adapter."""

import habitat

CAMERA = {"HFOV": 79, "POSITION": [0, 0.88, 0], "WIDTH": 96, "HEIGHT": 72}
CHALLENGE = {
    "ENVIRONMENT.MAX_EPISODE_STEPS": 500,
    "ENVIRONMENT.ITERATOR_OPTIONS.SHUFFLE": False,
    "SIMULATOR.TURN_ANGLE": 30,
    "SIMULATOR.TILT_ANGLE": 30,
    "SIMULATOR.ACTION_SPACE_CONFIG": "v1",
    "SIMULATOR.AGENT_0.SENSORS": ["RGB_SENSOR", "DEPTH_SENSOR"],
    "SIMULATOR.AGENT_0.HEIGHT": 0.88,
    "SIMULATOR.AGENT_0.RADIUS": 0.18,
    "SIMULATOR.HABITAT_SIM_V0.ALLOW_SLIDING": False,
    **{f"SIMULATOR.{kind}_SENSOR.{key}": value for kind in ("RGB", "DEPTH") for key, value in CAMERA.items()},
    "SIMULATOR.DEPTH_SENSOR.MIN_DEPTH": 0.5,
    "SIMULATOR.DEPTH_SENSOR.MAX_DEPTH": 5.0,
    "TASK.TYPE": "ObjectNav-v1",
    "TASK.POSSIBLE_ACTIONS": ["STOP", "MOVE_FORWARD", "TURN_LEFT", "TURN_RIGHT", "LOOK_UP", "LOOK_DOWN"],
    "TASK.SENSORS": ["OBJECTGOAL_SENSOR", "COMPASS_SENSOR", "GPS_SENSOR"],
    "TASK.GOAL_SENSOR_UUID": "objectgoal",
    "TASK.MEASUREMENTS": ["DISTANCE_TO_GOAL", "SUCCESS", "SPL", "SOFT_SPL"],
    "TASK.DISTANCE_TO_GOAL.DISTANCE_TO": "VIEW_POINTS",
    "TASK.SUCCESS.SUCCESS_DISTANCE": 0.1,
    "DATASET.TYPE": "ObjectNav-v1",
}


def build_config(file, scenes):
    settings = dict(CHALLENGE, **{"DATASET.DATA_PATH": file, "DATASET.SCENES_DIR": scenes})
    return habitat.get_config(opts=[token for pair in settings.items() for token in pair])


def load_episodes(file):
    """Returns each episode's id, scene, category, start pose and view points."""
    config = build_config(file, "").DATASET
    return [
        (
            *(episode.episode_id, episode.scene_id, episode.object_category),
            *(episode.start_position, episode.start_rotation),
            [view.agent_state.position for goal in episode.goals for view in goal.view_points],
        )
        for episode in habitat.make_dataset(config.TYPE, config=config).episodes
    ]


def run_rollout(file, scenes, index, actions):
    """Returns the observation before each action, and the final metrics."""
    config = build_config(file, scenes)
    dataset = habitat.make_dataset(config.DATASET.TYPE, config=config.DATASET)
    dataset.episodes = [dataset.episodes[index]]
    with habitat.Env(config, dataset) as env:
        history, observations = [], env.reset()
        for action in actions:
            history.append({name: value.copy() for name, value in observations.items()})
            observations = env.step(action)
        return history, {name: float(value) for name, value in env.get_metrics().items()}
