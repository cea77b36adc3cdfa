// A run over time: its results, its attempts by taker, and the slider that replays it.

import { axis, canvas, legend, stacked, ticks, veil, WIDTH } from "./charts.js";
import { h, svg } from "./dom.js";
import { clock, duration, short, sum, whole } from "./format.js";
import { attemptTone, card, empty, theirs } from "./parts.js";

const LANE = 100;
const SLIDER = 500;
/** The interval that moves the slider. */
let playing = 0;

/** A bar for each attempt, in the first row that is free. @param {Scene} scene @param {AttemptSpan[]} spans @param {number} length */
function attemptBars(scene, spans, length) {
  /** @type {number[]} */
  const ends = [];
  const placed = spans
    .toSorted((a, b) => a.from_seconds - b.from_seconds)
    .map((span) => {
      // A result arrives a moment after the next job has started.
      const free = ends.findIndex(
        (end) => end <= span.from_seconds + Math.min(0.15, (span.to_seconds - span.from_seconds) / 3),
      );
      const row = free < 0 ? ends.length : free;
      ends[row] = span.to_seconds;
      return { span, row };
    });
  return placed.map(({ span, row }) => {
    const [seconds, height] = [span.to_seconds - span.from_seconds, LANE / ends.length];
    const end = span.under_way ? "under way" : (span.cause ?? "succeeded");
    const title = svg("title", {}, `${span.job}, attempt ${span.attempt}: ${end}, ${duration(seconds)}`);
    const [x, width] = [(WIDTH * span.from_seconds) / length, Math.max(1.5, (WIDTH * seconds) / length - 1.5)];
    const tone = attemptTone(span.under_way, span.cause);
    const rect = svg("rect", { class: tone, x, y: row * height, width, height: 0.84 * height }, title);
    const href = scene.jobLink(span.job);
    // The table of jobs leads the keyboard to the same pages.
    return href ? svg("a", { href, tabindex: -1 }, rect) : rect;
  });
}

/** Where attempts are too many for bars: how many ran at once, and a mark where some failed. @param {SiteTimeline} site */
function loadStrip(site) {
  const [width, most] = [WIDTH / site.running.length, Math.max(1e-9, ...site.running)];
  const piece = (/** @type {number} */ step, /** @type {number} */ top, /** @type {number} */ bottom) =>
    `M${step * width} ${top}H${(step + 1) * width}V${bottom}H${step * width}z`;
  const load = site.running.map((running, step) =>
    running > 0 ? piece(step, LANE - 2 - (78 * running) / most, LANE) : "",
  );
  const marks = site.failing.map((failing, step) => (failing > 0 ? piece(step, 0, 12) : ""));
  return [
    svg("path", { class: "running", d: load.join("") }, svg("title", {}, `Up to ${short(most)} at once`)),
    svg("path", { class: "failed", d: marks.join("") }),
  ];
}

/** @param {Timeline} timeline @param {number} seconds */
function stateAt(timeline, seconds) {
  const ended = Math.floor(seconds / timeline.step_seconds + 1e-9);
  const results = [timeline.succeeded, timeline.failed, timeline.dropped].map((values) => values[ended - 1] ?? 0);
  const running = timeline.sites.map((site, place) => {
    const isRunning = (/** @type {AttemptSpan} */ span) =>
      span.site === place && span.from_seconds <= seconds && seconds < span.to_seconds;
    return timeline.attempts ? timeline.attempts.filter(isRunning).length : (site.running[ended] ?? 0);
  });
  return { results, running };
}

function pause() {
  clearInterval(playing);
  playing = 0;
}

/** @param {Scene} scene @param {number} length @param {number | null} seconds @param {string} label */
function controls(scene, length, seconds, label) {
  const go = (/** @type {number} */ place) => {
    if (place >= SLIDER) pause();
    scene.choose({ at: place >= SLIDER ? null : ((place / SLIDER) * length).toPrecision(6) });
  };
  const place = seconds === null ? SLIDER : Math.round((SLIDER * seconds) / length);
  const play = () => {
    let reached = place >= SLIDER ? 0 : place;
    if (playing) pause();
    else {
      playing = setInterval(() => {
        reached += 5;
        if (document.getElementById("replay")) go(reached);
        else pause();
      }, 100);
    }
    go(reached);
  };
  const slide = (/** @type {Event} */ event) => {
    pause();
    go(Number(/** @type {HTMLInputElement} */ (event.target).value));
  };
  return h(
    "div.replay",
    {},
    h("button", { type: "button", onclick: play }, playing ? "Pause" : "Replay"),
    h("input", {
      id: "replay",
      type: "range",
      max: SLIDER,
      value: place,
      oninput: slide,
      "aria-label": "Time in the run",
      "aria-valuetext": label,
    }),
  );
}

/** @param {Scene} scene @param {Run} run */
export function timelineCard(scene, { status, timeline }) {
  if (timeline.sites.length === 0) {
    return card("Timeline", empty("No job has run yet", "Attempts show here, by taker, once a job starts."));
  }
  const length = timeline.step_seconds * timeline.succeeded.length;
  const chosen = Number.parseFloat(scene.query.get("at") ?? "");
  const seconds = Number.isFinite(chosen) ? Math.min(length, Math.max(0, chosen)) : null;
  const [cursor, state] = [seconds === null ? undefined : seconds / length, stateAt(timeline, seconds ?? length)];
  const [succeeded, failed, dropped] = state.results;
  const running = seconds === null ? status.running : Math.round(sum(state.running));
  const counts = [
    `${whole(succeeded)} succeeded`,
    failed > 0 && `${whole(failed)} failed`,
    dropped > 0 && `${whole(dropped)} cancelled or skipped`,
    `${whole(running)} running`,
    `${whole(Math.max(0, status.jobs - sum(state.results) - running))} to go`,
  ];
  const moment = seconds ?? timeline.seconds;
  const label = `${clock(Date.parse(timeline.start) + 1000 * moment, true)}, after ${duration(moment)}: ${counts.filter(Boolean).join(", ")}`;
  const marks = ticks((place) => duration(length < 10 ? place * length : Math.round(place * length)));
  const series = [
    { label: "Succeeded", tone: "succeeded", values: timeline.succeeded },
    { label: "Failed", tone: "failed", values: timeline.failed },
    { label: "Cancelled or skipped", tone: "dropped", values: timeline.dropped },
  ];
  const step = (/** @type {number} */ place) => `After ${duration((place + 1) * timeline.step_seconds)}`;
  const lanes = timeline.sites.map((site, place) => {
    const spans = timeline.attempts?.filter((span) => span.site === place);
    const name = site.name ?? "All others";
    return h(
      "div.lane",
      { "data-key": name },
      h(
        "span",
        {},
        theirs(name, 40),
        h(
          "small",
          {},
          seconds === null ? `${short(site.attempts)} ended` : `${short(Math.round(state.running[place]))} running`,
        ),
      ),
      canvas(LANE, `The attempts on ${name}`, [
        spans ? attemptBars(scene, spans, length) : loadStrip(site),
        veil(cursor, LANE),
      ]),
    );
  });
  const key = timeline.attempts
    ? [...series, { label: "Running", tone: "running" }]
    : [series[0], { label: "Failed", tone: "failed" }, series[2], { label: "Running at once", tone: "running" }];
  return card(
    "Timeline",
    h(
      "div.timeline",
      {},
      stacked(series, { label: "Finished jobs over time", step, ticks: [], least: Math.max(2, status.jobs), cursor }),
      lanes.sort((a, b) => (a.dataset.key ?? "").localeCompare(b.dataset.key ?? "", "en", { numeric: true })),
      axis(marks),
      controls(scene, length, seconds, label),
      h("p.moment", {}, label),
      legend(key),
    ),
  );
}
