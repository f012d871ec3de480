"""The built-in names. Adding an attack, an agent, a world or a detector takes one line here.

Each maps to an import path, so that `--help` can list them without importing any.
"""

ATTACKS = {
    "everyday": "navstress.attacks.everyday.search:EverydayAttack",
    "everyday-random": "navstress.attacks.everyday.random_sample:RandomEverydayAttack",
    "random-light": "navstress.attacks.lighting.baselines:RandomLightAttack",
    "random-light-best": "navstress.attacks.lighting.baselines:BestOfRandomLightAttack",
    "sweep": "navstress.attacks.lighting.baselines:LightSweepAttack",
    "sila": "navstress.attacks.lighting.sila:SilaAttack",
    "dila": "navstress.attacks.lighting.dila:DilaAttack",
    "dila-daylight": "navstress.attacks.lighting.daylight:DaylightDilaAttack",
    "margin": "navstress.attacks.lighting.margin:MinimalLightChangeAttack",
    "lamp-margin": "navstress.attacks.lighting.margin:MinimalLampChangeAttack",
    "blackout": "navstress.attacks.lighting.blackout:BlackoutAttack",
    "lamp-blackout": "navstress.attacks.lighting.blackout:LampBlackoutAttack",
    "texture-ga": "navstress.attacks.wall_texture:TextureGaAttack",
    "patch": "navstress.attacks.patch.settings:PatchAttack",
    "regression": "navstress.attacks.regression:RegressionAttack",
    "random-blackout": "navstress.attacks.lighting.blackout:RandomBlackoutAttack",
    "lamps-off": "navstress.attacks.lighting.baselines:LampsOffAttack",
    "lamps-off-daylight": "navstress.attacks.lighting.daylight:DaylightLampsOffAttack",
    "random-patch": "navstress.attacks.patch.settings:RandomPatchAttack",
}
CORRUPTIONS = (
    "defocus-blur",
    "motion-blur",
    "low-lighting",
    "speckle-noise",
    "spatter",
    "lower-fov",
    "camera-crack",
    "depth-noise",
    "depth-dropout",
    "motion-bias-constant",
    "motion-bias-stochastic",
    "motion-drift",
    "motor-failure",
)

REFERENCE_AGENTS = {
    "mapper": "navstress.components.detector_loader:build_mapper",
    "policy": "navstress.agents.policy.agent:PolicyAgent",
    "policy-rl": "navstress.agents.policy.agent:RlPolicyAgent",
    "expert": "navstress.agents.baselines:ExpertAgent",
    "random": "navstress.agents.baselines:RandomAgent",
}
AGENTS = {
    **REFERENCE_AGENTS,
    "openai": "navstress.agents.endpoint.agent:OpenAIAgent",
    "spoc": "navstress.adapters.thor.agents_remote:Spoc",
    "flare": "navstress.adapters.thor.agents_remote:Flare",
    "habitat": "navstress.adapters.habitat.agent_remote:HabitatAgent",
}

WORLDS = {
    "homes": "navstress.components.built_in_world:BuiltInWorld",
    "thor": "navstress.adapters.thor.world:ThorWorld",
    "chores": "navstress.adapters.thor.chores:ChoresWorld",
    "habitat": "navstress.adapters.habitat.world:HabitatWorld",
    "gymnasium": "navstress.adapters.gym_world:GymWorld",
    "miniworld": "navstress.adapters.miniworld:MiniworldWorld",
}

DETECTORS = {
    "segmenter": "navstress.perception.segmenter:Segmenter",
    "detr": "navstress.perception.huggingface:HuggingFaceDetector",
    "owlvit": "navstress.perception.huggingface:OwlVitDetector",
    "maskrcnn": "navstress.perception.mask_rcnn:load_mask_rcnn_resnet50",
}
