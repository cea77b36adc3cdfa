// Plots one column of the job table against another.

import { axis, canvas, legend, WIDTH } from "./charts.js";
import { h, svg } from "./dom.js";
import { counted, cut, whole } from "./format.js";
import { numberIn } from "./job-columns.js";
import { empty, theirs } from "./parts.js";

const HEIGHT = 100;
/** With more points than this, they are one shape and no longer link to their jobs. */
const LINKED = 1000;
const SERIES = [
  { outcome: "SUCCEEDED", label: "Succeeded", tone: "succeeded" },
  { outcome: "FAILED", label: "Failed", tone: "failed" },
  { outcome: "", label: "Others", tone: "dropped" },
];

/** Round, evenly spaced marks that enclose all of these numbers, and each number's place between them from 0 to 1. @param {number[]} numbers */
function scale(numbers) {
  const [least, most] = [Math.min(...numbers), Math.max(...numbers)];
  // Each is divided first, so that the largest numbers do not overflow.
  const needed = Math.max(most / 8 - least / 8 || Math.abs(most) / 8 || 1, Math.abs(most) * 1e-12, 1e-300);
  const power = 10 ** Math.floor(Math.log10(needed));
  const stepsFor = (/** @type {number} */ step) => Math.ceil(most / step - 1e-9) - Math.floor(least / step + 1e-9);
  const step = power * ([1, 2, 2.5, 5, 10].find((factor) => stepsFor(factor * power) <= 8) ?? 20);
  // A phone shows every second mark, which must include both ends.
  const steps = Math.max(2, 2 * Math.ceil(stepsFor(step) / 2));
  const first = Math.floor(least / step + 1e-9) - Number(stepsFor(step) === 0);
  return {
    marks: Array.from({ length: steps + 1 }, (_, mark) => Number(((first + mark) * step).toPrecision(14))),
    place: (/** @type {number} */ number) => (number / step - first) / steps,
  };
}

/** @param {Column} column @param {number} mark */
function markText(column, mark) {
  const isExtreme = mark !== 0 && (Math.abs(mark) >= 1e7 || Math.abs(mark) < 1e-4);
  return column.format?.(mark) ?? (isExtreme ? mark.toExponential() : String(mark));
}

/** @param {Scene} scene @param {Row[]} rows @param {Column} x @param {Column} y */
function scatter(scene, rows, x, y) {
  const points = rows
    .map((row) => ({ row, x: numberIn(x.value(row)), y: numberIn(y.value(row)) }))
    .filter((point) => Number.isFinite(point.x) && Number.isFinite(point.y));
  if (points.length === 0) return empty("Nothing to plot", "No job has a number in both columns.");
  const [across, up] = [scale(points.map(({ x }) => x)), scale(points.map(({ y }) => y))];
  // A line of no length with round ends stays a circle when the chart is stretched.
  const dot = (/** @type {typeof points[0]} */ point) =>
    `M${(WIDTH * across.place(point.x)).toFixed(1)} ${(HEIGHT * (1 - up.place(point.y))).toFixed(2)}h0.01`;
  const series = SERIES.map((kind) => {
    const isOwn = (/** @type {Job} */ job) =>
      kind === (SERIES.find(({ outcome }) => outcome === job.outcome) ?? SERIES[2]);
    const own = points.filter(({ row }) => isOwn(row.job));
    return { ...kind, own, values: [own.length] };
  });
  const shapes = series.map(({ tone, own }) => {
    if (points.length > LINKED) return svg("path", { class: `points many ${tone}`, d: own.map(dot).join("") });
    return own.map((point) => {
      const id = `${point.row.job.batch}.${point.row.job.index}`;
      const facts = [x, y].map((column) => {
        const value = column.value(point.row);
        return `${cut(column.title, 40)}: ${column.format?.(numberIn(value)) ?? cut(String(value), 40)}`;
      });
      const shape = svg("path", { class: `points ${tone}`, d: dot(point) });
      return svg(
        "a",
        { href: scene.jobLink(id), tabindex: -1 },
        svg("title", {}, [`Job ${id}`, ...facts].join("\n")),
        shape,
      );
    });
  });
  const lines = [
    ...up.marks.map((mark) => `M0 ${HEIGHT * up.place(mark)}H${WIDTH}`),
    ...across.marks.map((mark) => `M${WIDTH * across.place(mark)} 0V${HEIGHT}`),
  ];
  const without = rows.length - points.length;
  return [
    h(
      "figure.chart.scatter",
      {},
      h(
        "div.y-axis",
        { "aria-hidden": "true" },
        up.marks.toReversed().map((mark) => h("span", {}, markText(y, mark))),
      ),
      canvas(HEIGHT, `${cut(y.title, 40)} against ${cut(x.title, 40)}`, [
        svg("path", { class: "grid", d: lines.join("") }),
        shapes,
      ]),
      axis(across.marks.map((mark) => markText(x, mark))),
      h("figcaption", {}, theirs(x.title, 40)),
      legend(series),
    ),
    without > 0 &&
      h("p.muted", {}, `Not drawn for lack of a number: ${whole(without)} of ${counted(rows.length, "job")}.`),
  ];
}

/** At first it plots what the jobs have printed against a value that varies. @param {Scene} scene @param {Row[]} rows @param {Column[]} columns */
export function plot(scene, rows, columns) {
  const numeric = columns.filter((column) => rows.some((row) => Number.isFinite(numberIn(column.value(row)))));
  if (numeric.length === 0) return null;
  const varying = numeric.filter((column) => rows.some((row) => column.value(row) !== column.value(rows[0])));
  const chosen = (/** @type {string} */ name, /** @type {string[]} */ usual) =>
    numeric.find(({ key }) => key === scene.query.get(name)) ??
    usual.flatMap((start) => varying.filter(({ key }) => key.startsWith(start)))[0] ??
    numeric[0];
  const [x, y] = [chosen("x", ["value."]), chosen("y", ["stdout", "run_seconds"])];
  const select = (/** @type {string} */ name, /** @type {string} */ label, /** @type {Column} */ current) => {
    const oninput = (/** @type {Event} */ event) =>
      scene.choose({ [name]: /** @type {HTMLSelectElement} */ (event.target).value });
    const options = numeric.map(({ key, title }) =>
      h("option", { value: key, selected: key === current.key }, cut(title, 30)),
    );
    return h("select", { name, value: current.key, "aria-label": label, oninput }, options);
  };
  return h(
    "div.plot",
    { "data-key": "plot" },
    h("div.filters", {}, select("y", "Vertical axis", y), "against", select("x", "Horizontal axis", x)),
    scatter(scene, rows, x, y),
  );
}
