// The columns of a batch's job table: how each is shown, sorted and plotted.

import { h } from "./dom.js";
import { duration, size } from "./format.js";
import { idCell, stateCell, theirs } from "./parts.js";
import { fileCell, fromBase64, shownFiles } from "./previews.js";

/** The most columns for values, and again for the keys of outputs. */
const MOST_COLUMNS = 24;

const STRING = String.raw`"(?:[^"\\]|\\.)*"`;
const SCALAR = String.raw`${STRING}|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?|true|false|null|NaN|-?Infinity`;
const LIST = String.raw`\[(?:(?:${SCALAR})(?:,(?:${SCALAR}))*)?\]`;
const PAIR = new RegExp(String.raw`\s*(${STRING})\s*:\s*(${SCALAR}|${LIST})\s*(?:,(?=\s*")|(?=}$))`, "gy");
const NUMBER = /^\s*[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|Infinity)\s*$/;
const WORDS = new Intl.Collator("en", { numeric: true });

/** The keys and values of one flat JSON object, which may have lists as a service gives them. `JSON.parse` would round the numbers. @param {string} output */
function flatObject(output) {
  const text = output.trim();
  const pairs = text.startsWith("{") ? Array.from(text.slice(1).matchAll(PAIR)) : [];
  if (pairs.map(([all]) => all).join("") !== text.slice(1, -1) || pairs.length === 0) return null;
  try {
    const read = (/** @type {string} */ value) =>
      value[0] === '"' ? JSON.parse(value) : value === "null" ? "" : value;
    /** @type {Map<string, string>} */
    const keys = new Map(pairs.map(([, key, value]) => [read(key), read(value)]));
    return keys.size === pairs.length ? keys : null;
  } catch {
    return null;
  }
}

/** @param {Job} job @returns {Row} */
export function rowOf(job) {
  const row = { job, values: new Map(Object.entries(job.values)), keys: new Map(), text: "" };
  if (!job.stdout?.data) return row;
  const text = new TextDecoder().decode(fromBase64(job.stdout.data)).replace(/\n$/, "");
  const keys = flatObject(text);
  return keys ? { ...row, keys } : { ...row, text };
}

/** NaN for anything but a decimal number. @param {string | number | null | undefined} value */
export function numberIn(value) {
  return typeof value === "number" ? value : NUMBER.test(value ?? "") ? Number(value) : Number.NaN;
}

/** @param {string} key @param {string} title @param {Row[]} rows @param {(row: Row) => string | undefined} value @returns {Column} */
function textColumn(key, title, rows, value) {
  const isNumeric = rows.every((row) => !value(row) || !Number.isNaN(numberIn(value(row))));
  return { key, title, classes: isNumeric ? "number" : "text", value, cell: (row) => theirs(value(row) ?? "", 60) };
}

/** @param {string} key @param {string} title @param {(job: Job) => number | null} value @param {(amount: number | null) => string} format @returns {Column} */
function measure(key, title, value, format) {
  return {
    key,
    title,
    classes: "number",
    value: ({ job }) => value(job),
    cell: ({ job }) => format(value(job)),
    format,
  };
}

/** @param {Row} row */
function outputCell({ job, text }) {
  const isLong = job.stdout && job.stdout.size > 0 && !job.stdout.data;
  return [
    isLong ? h("span.muted", {}, size(job.stdout?.size)) : theirs(text, 80),
    job.reason && h("small.reason", {}, theirs(job.reason)),
  ];
}

/** The columns that these rows need, and how many more were left out. @param {View} scene @param {Row[]} rows */
export function columnsOf(scene, rows) {
  const names = Array.from(new Set(rows.flatMap((row) => Array.from(row.values.keys())))).sort();
  const keys = Array.from(new Set(rows.flatMap((row) => Array.from(row.keys.keys()))));
  const label = (/** @type {Row} */ { job }) => job.step ?? job.name ?? "";
  const hasOutput = (/** @type {Row} */ row) => row.job.reason || (row.job.stdout?.size && row.keys.size === 0);
  /** @type {(Column | false)[]} */
  const columns = [
    {
      key: "job",
      title: "Job",
      classes: "tight",
      value: ({ job }) => job.index,
      cell: ({ job }) => idCell(scene, job),
    },
    {
      key: "state",
      title: "State",
      classes: "tight",
      value: ({ job }) => job.outcome ?? job.status,
      cell: ({ job }) => stateCell(job),
    },
    rows.some(label) && textColumn("step", rows.some(({ job }) => job.step) ? "Step" : "Name", rows, label),
    ...names
      .slice(0, MOST_COLUMNS)
      .map((name) => textColumn(`value.${name}`, name || "Value", rows, (row) => row.values.get(name))),
    ...keys.slice(0, MOST_COLUMNS).map((key) => {
      const title = names.includes(key) || !key ? `stdout.${key}` : key;
      return textColumn(`stdout.${key}`, title, rows, (row) => row.keys.get(key));
    }),
    rows.some(hasOutput) && {
      key: "stdout",
      title: "Output",
      classes: "text",
      value: (row) => row.text,
      cell: outputCell,
    },
    rows.some(({ job }) => shownFiles(job).length > 0) && {
      key: "files",
      title: "Files",
      classes: "text",
      value: ({ job }) => shownFiles(job).join(", "),
      cell: ({ job }) => fileCell(scene, job),
    },
    { ...textColumn("taker", "Taker", rows, ({ job }) => job.taker ?? "–"), classes: "wide tight" },
    { ...measure("attempts", "Attempts", (job) => job.attempts, String), classes: "number wide", format: undefined },
    measure("run_seconds", "Run time", (job) => job.run_seconds, duration),
    measure("peak_memory", "Peak memory", (job) => job.peak_memory, size),
  ];
  const leftOut = Math.max(0, names.length - MOST_COLUMNS) + Math.max(0, keys.length - MOST_COLUMNS);
  return { columns: columns.filter((column) => column !== false), leftOut };
}

/** Numbers come first, then text, then empty cells, in either direction. Equal rows stay in job order. @param {Row[]} rows @param {Column} column @param {boolean} isDescending */
export function sorted(rows, column, isDescending) {
  const entries = rows.map((row) => {
    const [text, number] = [String(column.value(row) ?? ""), numberIn(column.value(row))];
    return { row, text, number, kind: text === "" ? 2 : Number(Number.isNaN(number)) };
  });
  /** Whole numbers of over 15 digits can be equal as floats, and still differ. @param {typeof entries[0]} a @param {typeof entries[0]} b */
  const ascending = (a, b) => {
    if (a.kind > 0) return WORDS.compare(a.text, b.text);
    if (a.number !== b.number) return a.number < b.number ? -1 : 1;
    return [a, b].every(({ text }) => /^-?\d+$/.test(text)) ? Number(BigInt(a.text) - BigInt(b.text)) : 0;
  };
  entries.sort((a, b) => a.kind - b.kind || (isDescending ? ascending(b, a) : ascending(a, b)));
  return entries.map(({ row }) => row);
}
