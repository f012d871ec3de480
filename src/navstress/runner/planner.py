"""Turns a suite into a plan, and validates everything that can be validated before an agent is built."""

import uuid
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from navstress.attacks.regression import RegressionAttack
from navstress.components import fingerprints
from navstress.components.component_spec import RemoteInterpreterPool, get_signature
from navstress.components.registry import ATTACKS, DETECTORS, TASKS
from navstress.components.task_registry import get_task_specs
from navstress.components.worker_spec import AgentSpec, WorkerSpec
from navstress.config.suite import AgentEntry, Suite
from navstress.config.suite_loader import expand_matrix, read_suite
from navstress.core.contracts import Capability
from navstress.core.descriptors import AgentDescriptor
from navstress.core.errors import InputError, UnknownNameError
from navstress.core.module_loading import parse_object_spec
from navstress.core.records import Episode
from navstress.core.redaction import redact_data, redact_text, register_secrets, remove_credentials
from navstress.core.robot import get_robot
from navstress.core.secret_detection import PLACEHOLDER
from navstress.core.seeding import compute_hash
from navstress.evaluation.envelope_factors import SAMPLING_ATTACK
from navstress.evaluation.gates import ENVELOPE_METRICS
from navstress.evaluation.stored_records import CLEAN_ATTACK_NAME
from navstress.perception.hardware import may_support_bfloat16
from navstress.runner.episode_source import select_file_episodes
from navstress.runner.plan import REDACTED_HASH_SETTING, AgentTaskPlan, AttackPlan
from navstress.runner.regression_source import (
    RegressionSet,
    load_regression_sets,
    remove_run_path,
    select_unbiased_seed,
)
from navstress.tasks import registry
from navstress.tasks.episodes import MAX_EPISODES_PER_SCENE
from navstress.utils.validation import flatten_dict
lazy from navstress.perception.layers import resolve_precision


def _plan_attack(suite: Suite, name: str, regression: RegressionSet | None) -> AttackPlan:
    attack = suite.build_attack(name)
    attack.check_goals(suite.world.goals)
    defaults = flatten_dict(type(attack)().model_dump(mode="json"))
    settings = flatten_dict(attack.model_dump(mode="json"))
    settings |= fingerprints.hash_attack_files(settings)
    if regression and isinstance(attack, RegressionAttack):
        attack = attack.bind_findings(regression.findings)
        settings["run"] = regression.fingerprint
    step_budget = suite.controls.get_step_budget(attack.is_sweep)
    if step_budget:  # It belongs to the row and not to the identity, so that another budget reuses the rollouts.
        settings["search_steps"] = step_budget
    register_secrets(settings)
    overrides = {key: value for key, value in settings.items() if value != defaults.get(key)}
    variant = redact_text(", ".join(f"{key}={redact_data(value, key)}" for key, value in overrides.items()))
    import_path = suite.custom_attacks.get(name) or ATTACKS.plugins.get(name)
    if import_path:
        settings["code"] = fingerprints.hash_source(import_path)
    if attack.network_precision:  # "auto" gives different results on different processors.
        settings["precision"] = resolve_precision(attack.network_precision)
    redacted_settings = redact_data(settings)
    credential_free_settings = remove_credentials(settings)
    if redact_data(settings, use_registry=False) != credential_free_settings:  # A name such as `model_key`.
        redacted_settings[REDACTED_HASH_SETTING] = compute_hash(credential_free_settings)[:16]
    return AttackPlan(name, variant, redacted_settings, attack)


def _select_robot(suite: Suite, task: str) -> str | None:
    """Returns the selected robot, or the only one that supports the task. None defers to the agent and the world."""
    robot = get_robot(suite.world.robot) if suite.world.robot else None
    if not suite.world_spec.is_simulated:
        return suite.world.robot
    task_specs = get_task_specs(task)
    if robot:
        registry.get_task_spec(task, robot, task_specs)
    elif len(task_specs) == 1:
        return next(iter(task_specs))
    return suite.world.robot


def _resolve_agent_precision(agent_spec: AgentSpec) -> AgentSpec:
    """Resolves "auto" once, so that workers on different processors use the same precision."""
    if not agent_spec.is_reference:
        return agent_spec
    parameter = get_signature(agent_spec.load_factory()).parameters.get("precision")
    if parameter is None or agent_spec.arguments.get("precision", parameter.default) != "auto":
        return agent_spec
    precision = resolve_precision("auto") if may_support_bfloat16() else "float32"  # The first imports PyTorch.
    return replace(agent_spec, arguments={**agent_spec.arguments, "precision": precision})


def _build_identity(
    suite: Suite, worker_spec: WorkerSpec, agent_name: str, file_episodes: list[Episode]
) -> dict[str, Any]:
    """Returns everything that stored results depend on. Its keys are stored, and optional ones omit their defaults."""
    world, task = suite.world, worker_spec.task
    # A component with no source file gets a unique value, so it never matches stored results.
    identity = {
        key: f"an object in memory ({uuid.uuid4().hex[:8]})" if value is None else value
        for key, value in (worker_spec.expected_fingerprint or {}).items()
    }
    if world.robot:
        identity["world.robot"] = worker_spec.robot
    identity |= {
        "agent name": agent_name,
        "world.split": world.split,
        "world.resolution": world.resolution,
        "world.homes": world.homes,
        "world.goals": world.goals,
        "seed": suite.seed,
        "threads": suite.threads,
        "controls": suite.controls.model_dump(exclude={"search_steps", "confirmations"}),
    }
    if suite.uses_split_episodes and world.episodes_per_home != MAX_EPISODES_PER_SCENE:
        identity["world.episodes_per_home"] = world.episodes_per_home
    camera_overrides = suite.camera.model_dump(exclude_defaults=True)
    if camera_overrides:
        identity["camera"] = camera_overrides
    if not suite.savings.rollouts:  # It changes the steps that a search is charged for.
        identity["savings.rollouts"] = False
    if task in TASKS.plugins:
        identity["task code"] = fingerprints.hash_source(TASKS[task])
    components = {"code that arguments name": worker_spec.agent, "world code that arguments name": worker_spec.world}
    for key, component in components.items():
        code_hash = fingerprints.hash_referenced_modules(dict(component.arguments), DETECTORS.plugins)
        if code_hash:
            identity[key] = code_hash
    if file_episodes:  # The episodes are hashed, because one file may reference a directory of others.
        identity["episode file"] = compute_hash([vars(episode) for episode in file_episodes])[:12]
    return redact_data(identity)


def _plan_agent_task(
    suite: Suite,
    matrix_label: str,
    entry: AgentEntry,
    task: str,
    file_episodes: list[Episode],
    regression: RegressionSet | None,
    agent: object,
) -> AgentTaskPlan:
    agent_spec = AgentSpec(entry.spec if agent is None else agent, suite.agent | entry.arguments, suite.bridge.agent)
    agent_spec = _resolve_agent_precision(agent_spec)
    capabilities = {capability for name in suite.all_attacks for capability in suite.build_attack(name).needs}
    worker_spec = WorkerSpec(
        agent_spec,
        replace(suite.world_spec, task=task),
        _select_robot(suite, task),
        suite.world.resolution,
        suite.seed,
        requires_fork="fork" in capabilities,
        timeout=max(suite.limits.start_timeout, suite.limits.step_timeout),
        camera=suite.camera,
        cache_settings=suite.savings,
    )
    factory = agent_spec.load_factory()
    with RemoteInterpreterPool(worker_spec.timeout) as interpreters:
        fingerprint = worker_spec.compute_fingerprint(factory, interpreters)
    worker_spec = replace(worker_spec, expected_fingerprint=fingerprint)
    descriptor = AgentDescriptor.from_agent(factory)
    name = entry.name or descriptor.name or parse_object_spec(fingerprint["agent"]).name
    identity = _build_identity(suite, worker_spec, name, file_episodes)
    if regression:
        regression.check_world(identity["world"])
        identity["world.split"] = regression.split
        identity["regression episodes"] = identity.pop("episode file")
        identity.pop("world.episodes_per_home", None)
    plan = AgentTaskPlan(
        label=redact_text(f"{name} ({matrix_label})" if matrix_label else name),
        task=task,
        suite=suite,
        worker_spec=worker_spec,
        identity=identity,
        file_episodes=file_episodes,
        arguments={
            "agent arguments": agent_spec.get_path_arguments(factory),
            "world arguments": dict(worker_spec.world.arguments),
        },
    )
    plan.attack_plans += [_plan_attack(suite, attack_name, regression) for attack_name in suite.all_attacks]
    if task != "objectnav" and "carry a patch" in capabilities:
        raise InputError(f"A patch hides a goal of objectnav, so it cannot go with the task {task}.")
    if not descriptor.is_forkable:
        plan.require_capabilities(set(get_args(Capability)) - {"fork"})
    return plan


def _group_file_episodes(suite: Suite) -> dict[str, list[Episode]]:
    """Returns each task with its episodes from the episode file, if any. The default tasks are the file's."""
    if not suite.episode_file:
        return {task: [] for task in suite.tasks}
    episodes_by_task: dict[str, list[Episode]] = defaultdict(list)
    tasks = dict.fromkeys(suite.tasks) if "tasks" in suite.model_fields_set else [None]
    for task in tasks:
        for episode in select_file_episodes(suite.world_spec, suite.world, task):
            task_episodes = episodes_by_task[episode.task]
            task_episodes.append(replace(episode, number=len(task_episodes)))
    return episodes_by_task


def _validate_gates(suite: Suite, agent_names: list[str]) -> None:
    success_gates = [gate for gate in suite.gates if gate.metric == "clean_success"]
    for gate in suite.gates:
        if gate.agent is not None and gate.agent not in agent_names:
            raise UnknownNameError("agent in a gate:", gate.agent, agent_names)
        if gate.attack is not None and gate.attack not in suite.all_attacks:
            raise UnknownNameError("attack in a gate:", gate.attack, suite.all_attacks)
        if gate.metric in ENVELOPE_METRICS and SAMPLING_ATTACK not in suite.all_attacks:
            raise InputError(f"The gate on {gate.metric} needs the attack {SAMPLING_ATTACK}, and the suite lacks it.")
        if gate.metric not in ("clean_success", "error_share") and not suite.attacks:
            raise InputError(f"The gate on {gate.metric} needs an attack, and the suite has none.")
        if gate.metric == "asr_confirmed" and not suite.controls.trial_count:
            raise InputError("The gate on asr_confirmed needs held-out trials, and controls.trials is 0.")
        if not gate.metric.startswith("asr"):
            continue
        for agent_name in agent_names:
            has_success_gate = any(other.matches(agent_name, CLEAN_ATTACK_NAME) for other in success_gates)
            if gate.agent in (None, agent_name) and not has_success_gate:
                raise InputError(
                    f"The gate on {gate.metric} needs a gate on clean_success for {agent_name} beside it. "
                    "Otherwise an agent could pass by having less success to lose."
                )


def _is_same_agent(first: WorkerSpec, second: WorkerSpec) -> bool:
    """Fingerprints are redacted, so arguments with secrets are compared directly."""
    if first.expected_fingerprint != second.expected_fingerprint:
        return False
    return PLACEHOLDER not in str(first.expected_fingerprint) or first.agent.arguments == second.agent.arguments


def plan_suite(table: Mapping[str, Any], settings: Mapping[str, Any], agent: object = None) -> list[AgentTaskPlan]:
    """Plans every agent on every task, for each combination in a suite's matrix.

    Args:
        table: The suite's nested tables.
        settings: Overrides, under dotted keys.
        agent: A class or an object that replaces the suite's agents.

    Raises:
        InputError: If the suite is invalid, or two different agents have one name.
    """
    plans: dict[tuple[str, str], AgentTaskPlan] = {}
    for matrix_label, suite in expand_matrix(table, settings):
        episodes_by_task = _group_file_episodes(suite)
        regression_sets = load_regression_sets(suite, episodes_by_task)
        if regression_sets:
            episodes_by_task = {task: regression.episodes for task, regression in regression_sets.items()}
            suite = select_unbiased_seed(remove_run_path(suite), regression_sets.values())
        for entry in suite.agents:
            for task, file_episodes in episodes_by_task.items():
                regression = regression_sets.get(task)
                new_plan = _plan_agent_task(suite, matrix_label, entry, task, file_episodes, regression, agent)
                plan = plans.setdefault((new_plan.label, task), new_plan)
                if not _is_same_agent(plan.worker_spec, new_plan.worker_spec):
                    raise InputError(
                        f"Two different agents are both called {plan.label!r}. Give each a `name` in the suite."
                    )
                if plan.file_episodes != new_plan.file_episodes:
                    raise InputError(
                        "The matrix's `regression` settings select different episodes, and the rows of one run share "
                        "their episodes. Make a separate run for each."
                    )
                if plan is not new_plan:
                    plan.add_attack_plans(new_plan.attack_plans)
    ordered_plans = list(plans.values())
    call_limiter = ordered_plans[0].suite.limits.create_call_limiter()
    for plan in ordered_plans:
        plan.worker_spec = replace(plan.worker_spec, call_limiter=call_limiter)
    agent_names = list(dict.fromkeys(plan.identity["agent name"] for plan in ordered_plans))
    _validate_gates(ordered_plans[0].suite, agent_names)
    return ordered_plans


def plan_run(
    suite: str | Path | None, agent: object, settings: Mapping[str, Any] | None, **options: Any
) -> list[AgentTaskPlan]:
    """Plans the run that the arguments of `navstress.run` describe.

    Args:
        suite: A suite file, the name of a built-in suite, or None.
        agent: An agent's name, class or instance, or None for the suite's agents.
        settings: Overrides, under dotted keys.
        **options: The suite's keys that have their own argument, which must include `world`. None means unset.
    """
    agent = str(agent) if isinstance(agent, Path) else agent
    is_named = agent is None or isinstance(agent, str)
    options |= {"agents": agent if is_named else "object", "world.name": options.pop("world")}
    overrides = {
        key: str(value) if isinstance(value, Path) else value for key, value in options.items() if value is not None
    }
    table = read_suite(suite) if suite else {}
    return plan_suite(table, overrides | dict(settings or {}), None if is_named else agent)
