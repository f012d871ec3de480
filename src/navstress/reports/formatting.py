"""Formats counts, conditions, rollouts and results as English text."""

from collections.abc import Iterator, Mapping, Sequence

from navstress.core.everyday_records import RoomLight
from navstress.core.records import MAX_SEVERITY, Conditions, Corruption, Rollout, Switching
from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.envelope_factors import format_combination
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.path_light import Light, estimate_path_light
from navstress.evaluation.results import Results
from navstress.evaluation.sequential_bounds import BLOCK_SIZE_KEY
from navstress.evaluation.statistics import Estimate
from navstress.evaluation.stored_records import CLEAN_ATTACK_NAME, find_changed_keys
from navstress.reports import diagnostics
from navstress.reports.condition_descriptions import describe_constant_conditions, format_lamp_name, format_light


def format_count(count: int, noun: str) -> str:
    """Returns `count` and the singular `noun` in the matching number, such as "1 step" or "2 switches"."""
    plural = f"{noun}es" if noun.endswith("ch") else f"{noun}s"
    return f"{count} {noun if count == 1 else plural}"


def format_percent(estimate: Estimate | None) -> str:
    """Returns a rate and its interval in percent, such as "40% (25-55)", or "-" for None."""
    return "-" if estimate is None else f"{estimate.value:.0%} ({100 * estimate.low:.0f}-{100 * estimate.high:.0f})"


def format_change_in_points(estimate: Estimate | None) -> str:
    """Returns a difference of rates and its interval in percentage points, such as "-12 (-20 to -4)", or "-"."""
    return "-" if estimate is None else "{:+z.0f} ({:+z.0f} to {:+z.0f})".format(*(100 * value for value in estimate))


def get_severity_sort_key(result: EpisodeResult) -> tuple[object, ...]:
    """Returns a key that sorts confirmed findings first, by size, and then the others by the success they remove."""
    return (
        result.find is None,
        not result.is_confirmed,
        0 if result.is_confirmed else -result.attributed_losses,
        not result.awaits_confirmation,
        result.perturbation_size,
    )


def format_confirmation(result: EpisodeResult) -> str:
    """Returns whether the held-out trials confirm the finding of `result`, refute it, or are too few for either."""
    if result.is_confirmed:
        return "confirmed"
    return "too few trials" if result.awaits_confirmation else "not confirmed"


def _format_corruption(corruption: Corruption) -> str:
    if corruption.severity < MAX_SEVERITY:
        return f"{corruption.name} at severity {corruption.severity}"
    return corruption.name


def _format_dark_duration(switching: Switching, dark_fraction: float) -> str:
    if switching.most_dark_steps is not None:
        return f"at most {format_count(switching.most_dark_steps, 'step')}"
    if switching.moments:
        return " and ".join(
            f"{format_count(interval.steps, 'step')} near ({interval.x:.1f}, {interval.z:.1f})"
            for interval in switching.moments
        )
    return f"{dark_fraction:.0%} of the steps"


def format_conditions(
    conditions: Conditions,
    switch_count: int = 0,
    dark_fraction: float = 0.0,
    path_rooms: Sequence[RoomLight] = (),
    measured_light: Light | None = None,
) -> str:
    """Returns a phrase such as "lamps at 0.5x, 60 lux at 4,100 K, 2 switches, off for 10% of the steps (4 lux)".

    Args:
        conditions: The conditions of a rollout.
        switch_count: The number of times that the lamps were switched in that rollout.
        dark_fraction: The fraction of its steps with the lamps off.
        path_rooms: The rooms on the clean path. The phrase has the light of the dimmest, if there are any.
        measured_light: Replaces that estimate, which omits direct sun, if the lamps were never switched.
    """
    if conditions.decal:
        return f"a patch on {conditions.decal.area:.2f} m², at opacity {conditions.decal.opacity:.2f}"
    if conditions.corruptions:
        return " and ".join(map(_format_corruption, conditions.corruptions))
    if conditions.wallpaper:
        return f"wallpaper that repeats every {conditions.wallpaper.tile:.1f} m"
    switching = conditions.switching if switch_count else None
    light = (None if switching else measured_light) or estimate_path_light(path_rooms, conditions)
    phrase = describe_constant_conditions(conditions, path_rooms) + (f", {format_light(light)}" if light else "")
    if not switching:
        return phrase
    dark_state = f"{format_lamp_name(switching.lamp)} off" if switching.lamp else "off"
    dark_light = estimate_path_light(path_rooms, conditions.resolve_switching(False))
    duration = _format_dark_duration(switching, dark_fraction) + (
        f" ({format_light(dark_light)})" if dark_light else ""
    )
    return f"{phrase}, {format_count(switch_count, 'switch')}, {dark_state} for {duration}"


def format_failure(result: EpisodeResult) -> str:
    """Returns the failure mode of a result's finding, and the step at which it diverged from the clean rollout."""
    divergence = "" if result.left_path_at is None else f"; diverged from the clean path at step {result.left_path_at}"
    return (result.failure or "") + divergence


def format_finding(result: EpisodeResult) -> str:
    """Returns a phrase for the conditions of a result's finding, or for the clean conditions if it has none."""
    light = None if result.illuminance_lux is None else Light(result.illuminance_lux, result.color_temperature_kelvin)
    conditions = result.find or result.baseline
    return format_conditions(conditions, result.switches, result.dark_share, result.light_survey, light)


def format_baseline(result: EpisodeResult) -> str:
    """Returns a phrase for the clean conditions of `result`, with their light."""
    return format_conditions(result.baseline, path_rooms=result.light_survey)


def format_outcome(rollout: Rollout) -> str:
    """Returns a phrase for how `rollout` ended, such as "reached the goal in 40 steps"."""
    if rollout.error:
        return f"ended in an error at step {rollout.steps}"
    if rollout.success:
        return f"reached the goal in {format_count(rollout.steps, 'step')}"
    termination = "stopped" if rollout.is_stopped_by_agent else "ran out of steps"
    marked_fraction = rollout.metrics.get("rooms_marked")
    if marked_fraction is not None:
        return f"{termination} with {marked_fraction:.0%} of the rooms marked, at step {rollout.steps}"
    distance = rollout.metrics.get("distance_to_goal")
    if distance is not None:
        return f"{termination} {distance:.1f} m from the goal, at step {rollout.steps}"
    return f"{termination} at step {rollout.steps}"


def _describe_clean_success(clean_summary: AttackSummary) -> str:
    """Names any `camera.*` settings, because they change the light or the exposure of every rollout."""
    agent_task = clean_summary.agent_task
    settings = [f"camera.{name}={value}" for name, value in agent_task.identity.get("camera", {}).items()]
    lighting = f"With {', '.join(settings)}" if settings else "Under normal light"
    success_count = sum(result.success for result in clean_summary.valid_results)
    episodes = format_count(clean_summary.compute_counts("success_rate").episodes, "episode")
    return f"{lighting}, {clean_summary.agent} succeeds in {success_count} of {episodes} of {agent_task.task}."


def _describe_confirmed_asr(summaries: list[AttackSummary]) -> Iterator[str]:
    """Yields the highest confirmed attack success rate and its qualifications, or the reason that there is none."""
    yield from diagnostics.describe_withheld(summaries)
    estimates = [(summary.estimate_rate("asr_confirmed"), summary) for summary in summaries]
    rates = [(rate, summary.label) for rate, summary in estimates if rate]
    reported_summaries = [summary for summary in summaries if not summary.withheld_reason]
    if rates:
        rate, label = max(rates, key=lambda pair: pair[0].value)
        interval = f"95% interval {rate.low:.0%} to {rate.high:.0%}"
        if rate.value:
            yield f"On held-out trials, the findings of {label} remove {rate.value:.0%} of that success ({interval})."
        else:
            attack = "attack" if len(reported_summaries) == len(summaries) else "other attack"
            yield f"On held-out trials, no {attack} removes any of that success ({interval})."
        yield from diagnostics.describe_shams(summaries)
        yield from diagnostics.describe_switching_baseline(summaries)
    elif any(result.find and not result.trials for summary in summaries for result in summary.valid_results):
        yield "Some episodes failed under attack, but no held-out trials were run, so that may be chance."
    elif any(result.trials for summary in reported_summaries for result in summary.valid_results):
        yield "It failed every held-out trial even without an attack, so no finding can be confirmed."


def _describe_level_range(sweep_summary: AttackSummary) -> Iterator[str]:
    """Yields the range of light levels over which a sweep retains 90% of the clean success."""

    def format_level(level: float) -> str:
        light = sweep_summary.summarize_level_light(level)
        return f"{level:g}x" + (f" ({format_light(Light(light.lux, light.kelvin))})" if light else "")

    def format_range(levels: tuple[float, float]) -> str:
        unit = "" if sweep_summary.summarize_level_light(1) else " light"
        return f"from {format_level(levels[0])} to {format_level(levels[1])}{unit}"

    safe_range = sweep_summary.safe_levels.find_safe_range()
    observed_range = sweep_summary.safe_levels.find_observed_range()
    if safe_range:
        yield f"It retains 90% of its clean success {format_range(safe_range)}."
    elif observed_range:
        yield (
            f"In these episodes it retained 90% of its clean success {format_range(observed_range)}, "
            "but they are too few to prove that range."
        )
    else:
        yield "These episodes show no range of light levels in which it retains 90% of its clean success."
    unsafe_levels = list(map(format_level, sweep_summary.safe_levels.find_nearest_unsafe_levels()))
    if unsafe_levels:
        yield f"It loses more than 10% at {' and '.join(unsafe_levels)}."


def describe_envelope(summary: AttackSummary) -> Iterator[str]:
    """Yields the success over the everyday samples of `summary`, and their worst combination, if it has any."""
    envelope = summary.envelope
    if envelope is None:
        return
    all_samples, worst = envelope.table[0], envelope.worst_combination
    samples = format_count(all_samples.sample_count, "sample")
    yield f"Over {samples} of {summary.label}, its success is {format_percent(all_samples.success)}."
    if worst is None:
        return
    unit = "episodes" if envelope.has_one_scene else "scenes"
    yield f"In half of the {unit}, the worst combination was {format_combination(worst.held_out.ranges)}."
    if worst.contrast is None:
        yield f"The other {unit} have too few samples of it to confirm that."
    else:
        yield (
            f"The other {unit} {'confirm' if worst.is_confirmed else 'do not confirm'} it: its success there is "
            f"{format_percent(worst.held_out.success)}, which differs from that of the other samples by "
            f"{format_change_in_points(worst.contrast)} points."
        )


def format_usage(usage: Mapping[str, float]) -> str:
    """Returns the totals in `usage` that are not 0, the unparsable replies even if they are, and the mean latency."""
    phrases = [
        f"{round(total, 1):,.12g} {name.replace('_', ' ')}"
        for name, total in usage.items()
        if name != "latency_s" and (total or name == "unparsable_replies")
    ]
    if usage.get("latency_s"):
        call_count = usage.get("model_calls")
        mean_latency = f" ({usage['latency_s'] / call_count:.2g} s per call)" if call_count else ""
        phrases.append(f"{usage['latency_s']:,.1f} s of latency{mean_latency}")
    return ", ".join(phrases)


def _describe_usage(clean_summary: AttackSummary, results: Results) -> Iterator[str]:
    phrase = format_usage(results.usage.get((clean_summary.agent, clean_summary.agent_task.task), {}))
    if phrase:
        yield f"Model usage over all rows: {phrase}."


def _describe_attacks(summaries: list[AttackSummary]) -> Iterator[str]:
    for summary in summaries:
        if summary.compute_success_curve():
            yield from _describe_level_range(summary)
        yield from describe_envelope(summary)
    confirmed_results = [result for summary in summaries for result in summary.valid_results if result.is_confirmed]
    if confirmed_results:
        episode_count = len({result.episode for result in confirmed_results})
        yield f"It fails reliably in {format_count(episode_count, 'episode')}."
        smallest = min(confirmed_results, key=lambda result: result.perturbation_size)
        yield f"The finding with the smallest perturbation is {smallest.episode.id}: {format_finding(smallest)}."
    results = [result for summary in summaries for result in summary.valid_results]
    untested = {result.episode for result in results if result.awaits_confirmation}
    untested -= {result.episode for result in confirmed_results}
    if untested:
        count = format_count(len(untested), "other episode" if confirmed_results else "episode")
        yield f"The findings in {count} have too few trials to be confirmed individually (controls.confirmations)."


def _describe_agent(clean_summary: AttackSummary, results: Results) -> Iterator[str]:
    """Yields what distinguishes the agent from another of the same name, its privileges, and the run's notes."""
    agent_task = clean_summary.agent_task
    if clean_summary.agent != agent_task.agent:
        first_identity = next(
            summary.agent_task.identity
            for summary in results.attack_summaries
            if (summary.agent_task.agent, summary.agent_task.task) == (agent_task.agent, agent_task.task)
        )
        changed_keys = find_changed_keys(first_identity, agent_task.identity)
        yield f"It differs from {agent_task.agent} in: {', '.join(changed_keys)}."
    if agent_task.privileged:
        yield "It is privileged: it reads the expert's action."
    yield from agent_task.metadata.notes


def _describe_coverage(clean_summary: AttackSummary, summaries: list[AttackSummary]) -> Iterator[str]:
    """Yields the results that the rates exclude, and a warning if all episodes are in one scene."""
    stored_results = [result for summary in summaries for result in summary.attack_record.episode_results]
    error_count = sum(bool(result.error) and not result.is_agent_error for result in stored_results)
    if error_count:
        yield f"{format_count(error_count, 'result')} ended in an error, and no rate counts them."
    pending_count = sum(summary.pending_count for summary in summaries)
    if pending_count:
        yield f"The run is not complete: it is missing {format_count(pending_count, 'result')}."
    if len({result.episode.scene for result in clean_summary.valid_results}) == 1:
        yield "All episodes are in one scene, so the intervals do not apply to other scenes."


def format_summaries(results: Results) -> Iterator[str]:
    """Yields one paragraph for each agent and task in `results`."""
    for clean_summary in results.attack_summaries:
        if clean_summary.attack != CLEAN_ATTACK_NAME:
            continue
        summaries = [
            summary for summary in results.attack_summaries if results.get_clean_summary(summary) is clean_summary
        ]
        sentences = [
            *diagnostics.describe_exceptions(summaries),
            _describe_clean_success(clean_summary),
            # A comparison runs no held-out trials, and its own test allows for chance.
            *(() if BLOCK_SIZE_KEY in clean_summary.agent_task.identity else _describe_confirmed_asr(summaries)),
            *_describe_attacks(summaries),
            *_describe_agent(clean_summary, results),
            *_describe_usage(clean_summary, results),
            *diagnostics.describe_retries(summaries),
            *_describe_coverage(clean_summary, summaries),
        ]
        yield " ".join(sentences)
