// Sensors and incidents.

import { stacked, ticks } from "./charts.js";
import { h } from "./dom.js";
import { clock, counted, short, size } from "./format.js";
import { badge, theirs } from "./parts.js";

const STEPS = 120;
const SHOWN = 20;
/** @type {Record<string, string>} */
const CAUSES = {
  node: "Bad node",
  site: "Bad site",
  input: "Bad input",
  program: "Bad program",
  outage: "Outage",
  disk: "Full disk",
  remedy: "Remedy",
};
const IN_BYTES = ["free_memory", "free_disk", "disk_speed"];

/** @param {Readings | undefined} sensors */
export function readings(sensors) {
  const show = (/** @type {[string, number | null]} */ [name, value]) => {
    if (value === null) return `${name} unknown`;
    return `${name} ${IN_BYTES.includes(name) ? size(value) : short(value)}${name === "disk_speed" ? "/s" : ""}`;
  };
  return Object.entries(sensors ?? {})
    .map(show)
    .join(" · ");
}

/** A chart for each sensor. An unknown reading leaves a gap. @param {SensorHistory} history */
export function sensorCharts(history) {
  const times = history.times.map(Date.parse);
  const timeAt = (/** @type {number} */ place) => times[0] + place * (times[times.length - 1] - times[0]);
  const positions = Array.from({ length: STEPS }, (_, step) =>
    times.findLastIndex((time) => time <= timeAt(step / (STEPS - 1))),
  );
  return Object.entries(history.sensors).map(([name, values]) => {
    const [units, unit] = IN_BYTES.includes(name) ? [` in GiB${name === "disk_speed" ? "/s" : ""}`, 2 ** 30] : ["", 1];
    const label = `${name}${units}${values.includes(null) ? ", unknown in the gaps" : ""}`;
    const series = { label, tone: "running", values: positions.map((at) => (values[at] ?? 0) / unit) };
    const step = (/** @type {number} */ at) =>
      `${clock(timeAt(at / (STEPS - 1)), true)}${values[positions[at]] === null ? ": unknown" : ""}`;
    const options = { label, step, ticks: ticks((place) => clock(timeAt(place), true)), least: 1 };
    return [h("p.muted", {}, label), stacked([series], options)];
  });
}

/** The latest first. @param {Incident[]} incidents */
export function incidentList(incidents) {
  const item = (/** @type {Incident} */ incident) => {
    const facts = [
      clock(incident.began),
      counted(incident.count, incident.cause === "remedy" ? "run" : "attempt"),
      incident.takers.join(", "),
      incident.condition,
    ];
    return h(
      "li",
      { "data-key": incident.id },
      badge(incident.open ? "failed" : "dropped", CAUSES[incident.cause] ?? incident.cause),
      h(
        "div",
        {},
        h("strong", {}, theirs(incident.subject), ": ", theirs(incident.action, 300)),
        h("small.reason", {}, theirs(facts.filter(Boolean).join(" · "), 600)),
        incident.error && h("pre.excerpt", {}, incident.error),
      ),
    );
  };
  return h("ul.groups", {}, incidents.slice(-SHOWN).reverse().map(item));
}
