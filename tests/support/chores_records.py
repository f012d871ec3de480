"""A valid record of a CHORES episode file."""

CHORES_RECORD = {
    "task_type": "ObjectNavType",
    "house_index": 1,
    "natural_language_spec": "find a television",
    "agent_starting_position": [1.0, 0.901, 2.0],
    "agent_y_rotation": 90.0,
    "expert_length": 4,
    "synsets": ["television_receiver.n.01"],
    "synset_to_object_ids": {"television_receiver.n.01": ["Television|2|0"]},
    "broad_synset_to_object_ids": {"television_receiver.n.01": ["Television|2|0"]},
    "extras": {"chosen_object_id": "Television|2|0"},
}
