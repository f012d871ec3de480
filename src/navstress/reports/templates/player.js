// Annotations are an agent's output, so they reach the page only through `textContent` and `Option`.
const STEP_INTERVAL_MS = 120;

/** Draws a rollout's light level at each step, on axes that all the rollouts of a player share. */
function drawTimeline(timeline, levels, maxStepCount, maxLevel) {
  timeline.setAttribute("viewBox", `0 ${-maxLevel} ${maxStepCount} ${maxLevel}`);
  // The dark background covers only this rollout's steps, so that an early end does not look like a blackout.
  const background = timeline.querySelector("rect");
  background.setAttribute("y", -maxLevel);
  background.setAttribute("width", levels.length);
  background.setAttribute("height", maxLevel);
  timeline.querySelector("path").setAttribute("d", `M0 0${levels.map((level) => `V${-level}h1`).join("")}V0`);
}

/** Returns the [step, name, value] of each annotation of `rollout` whose value has the JavaScript type `type`. */
function listAnnotations(rollout, type) {
  return Object.entries(rollout.annotations).flatMap(([step, pairs]) =>
    pairs.filter(([, value]) => typeof value === type).map((pair) => [Number(step), ...pair]),
  );
}

function formatValue(value) {
  return typeof value === "number" && !Number.isInteger(value) ? String(Number(value.toPrecision(4))) : String(value);
}

/** Draws one bar per step for the numeric annotation that is selected, on axes that the rollouts share. */
function drawSeries(player, rollouts, maxStepCount) {
  const selectedName = player.querySelector("select").value;
  const series = rollouts.map((rollout) => listAnnotations(rollout, "number").filter(([, name]) => name === selectedName));
  const values = series.flat().map(([, , value]) => value);
  const [min, max] = [Math.min(0, ...values), Math.max(0, ...values)];
  const toY = (value) => (min - value) / (max - min || 1);
  player.querySelector(".series-choice span").textContent = `by step, from ${formatValue(min)} to ${formatValue(max)}`;
  rollouts.forEach(({ panel }, index) => {
    const bars = series[index].map(([step, , value]) => `M${step} ${toY(0)}V${toY(value)}h1V${toY(0)}`);
    panel.querySelector(".series").setAttribute("viewBox", `0 -1 ${maxStepCount} 1`);
    panel.querySelector(".series path").setAttribute("d", bars.join(""));
  });
}

/** Offers the names of the numeric annotations, with the goal's first, or removes the plots if there are none. */
function setUpSeries(player, rollouts, maxStepCount) {
  const names = new Set(rollouts.flatMap((rollout) => listAnnotations(rollout, "number")).map(([, name]) => name));
  if (!names.size) {
    player.querySelectorAll(".series, .series-choice").forEach((element) => element.remove());
    return;
  }
  const select = player.querySelector("select");
  select.append(...[...names].map((name) => new Option(name, name, false, name === player.dataset.goal)));
  select.addEventListener("change", () => drawSeries(player, rollouts, maxStepCount));
  drawSeries(player, rollouts, maxStepCount);
}

/** Lists the annotations of `step`. Without a text of its own, as in a chunk, it also gets the latest earlier ones. */
function showAnnotations({ annotations, texts, panel }, step) {
  const textStep = texts.findLast(([candidateStep]) => candidateStep <= step)?.[0];
  const earlierTexts = texts.filter(([candidateStep]) => candidateStep === textStep && textStep < step);
  const entries = [...(annotations[step] ?? []).map((pair) => [step, ...pair]), ...earlierTexts];
  const items = entries.map(([sourceStep, name, value]) => {
    const [item, term, description] = ["div", "dt", "dd"].map((tag) => document.createElement(tag));
    item.classList.add(typeof value);
    item.classList.toggle("earlier", sourceStep < step);
    term.textContent = sourceStep < step ? `${name}, from step ${sourceStep + 1}` : name;
    description.textContent = formatValue(value);
    item.append(term, description);
    return item;
  });
  panel.querySelector("dl").replaceChildren(...items);
}

/** Shows `requestedStep`, or the last step. A long rollout has frames for only some steps, and labels an older one. */
function showStep(rollout, requestedStep) {
  const { frameSteps, poses, lightLabels, heightLabels, actions, figure, panel, trajectory } = rollout;
  const step = Math.min(requestedStep, actions.length - 1);
  const frameIndex = frameSteps.findLastIndex((frameStep) => frameStep <= step);
  const frameStep = frameSteps[frameIndex];
  const spriteOffset = (100 * frameIndex) / Math.max(frameSteps.length - 1, 1);
  figure.querySelector("img").style.objectPosition = `0 ${spriteOffset}%`;
  figure.querySelector(".frame-label").textContent = frameStep < step ? `frame of step ${frameStep + 1}` : "";
  for (const cursor of [...figure.querySelectorAll("line"), ...panel.querySelectorAll("line")]) {
    cursor.setAttribute("transform", `translate(${step + 0.5})`);
  }
  const heightLabel = heightLabels?.[step] ?? "";
  panel.querySelector("output").value = `Step ${step + 1}: ${lightLabels[step]}, ${actions[step]}${heightLabel}`;
  showAnnotations(rollout, step);
  const [x, z, heading] = poses[step];
  const degrees = (-heading * 180) / Math.PI;
  trajectory.querySelector("path").setAttribute("transform", `translate(${x} ${z}) rotate(${degrees})`);
}

/** Draws a player's timelines, connects its controls, and shows the step that it opens at. */
function setUpPlayer(player) {
  const slider = player.querySelector("input");
  const playButton = player.querySelector(".play");
  const panels = player.querySelectorAll(".step");
  // The map lists the rollouts in reverse order, so that the clean path is on top.
  const trajectories = [...player.querySelectorAll(".map g")].reverse();
  const rollouts = [...player.querySelectorAll(".rollout")].map((figure, index) => {
    const data = JSON.parse(figure.querySelector("script").textContent);
    const texts = listAnnotations(data, "string");
    return { ...data, texts, figure, panel: panels[index], trajectory: trajectories[index] };
  });
  const maxStepCount = Math.max(...rollouts.map((rollout) => rollout.actions.length));
  const maxLevel = Math.max(1.25, ...rollouts.flatMap((rollout) => rollout.levels));
  for (const { figure, levels } of rollouts) {
    drawTimeline(figure.querySelector(".timeline"), levels, maxStepCount, maxLevel);
  }
  setUpSeries(player, rollouts, maxStepCount);

  let intervalId = null;
  const isAtEnd = () => slider.valueAsNumber === maxStepCount - 1;
  const showSelectedStep = () => rollouts.forEach((rollout) => showStep(rollout, slider.valueAsNumber));

  function pausePlayback() {
    clearInterval(intervalId);
    intervalId = null;
    playButton.textContent = "Play";
  }

  function startPlayback() {
    if (isAtEnd()) slider.value = 0;
    playButton.textContent = "Pause";
    intervalId = setInterval(() => {
      slider.stepUp();
      showSelectedStep();
      if (isAtEnd()) pausePlayback();
    }, STEP_INTERVAL_MS);
  }

  function showFocusStep() {
    pausePlayback();
    slider.value = player.dataset.focusStep;
    showSelectedStep();
  }

  playButton.addEventListener("click", () => (intervalId ? pausePlayback() : startPlayback()));
  player.querySelector(".divergence")?.addEventListener("click", showFocusStep);
  slider.addEventListener("input", showSelectedStep);
  slider.max = maxStepCount - 1;
  showFocusStep();
}

document.querySelectorAll(".player").forEach(setUpPlayer);
