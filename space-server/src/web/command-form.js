// The form for a plain command, which also changes an earlier batch.

import { h } from "./dom.js";
import { counted } from "./format.js";
import { batchForm, control, GOAL, labelled, lines, upload } from "./forms.js";
import { theirs } from "./parts.js";

/** @type {Spec} */
const SHELL_CODE = { executable: "/bin/sh", arguments: ["-c", ""], quote: true, bash: true };
/** The most values of a range that are listed for editing. */
const LISTED = 1000;

/** Each has a key, a label, and the unit in which it is typed. */
const NUMBERS = /** @type {const} */ ([
  ["cpus", "Cores", 1],
  ["gpus", "GPUs", 1],
  ["memory", "Memory in GiB", 2 ** 30],
  ["time_seconds", "Time limit in minutes", 60],
  ["retries", "Retries", 1],
]);

/** @typedef {{ element: HTMLElement, input: HTMLInputElement, apply(spec: Spec, text: string): void }} Setting */

/** @param {Spec} spec @returns {Setting | null} */
function command(spec) {
  const [option, code, ...rest] = spec.arguments ?? [];
  if (spec.bash && option === "-c") {
    const input = control("textarea.code", { name: "command", rows: 3, required: true }, code);
    const element = labelled("Command", input, "Bash code. Each job runs in a fresh folder, and its files come back.");
    return { element, input, apply: (job, text) => Object.assign(job, { arguments: [option, text, ...rest] }) };
  }
  const words = [spec.executable ?? [], spec.arguments ?? []].flat();
  if (words.some((word) => /[\r\n]/.test(word) || word.trim() === "")) return null;
  const input = control("textarea.code", { name: "command", rows: Math.min(12, words.length + 1) }, words.join("\n"));
  const what = spec.executable
    ? "The program and its arguments"
    : ["The arguments of ", theirs(spec.application ?? "")];
  const apply = (/** @type {Spec} */ job, /** @type {string} */ text) => {
    job.arguments = lines(text);
    if (job.executable) job.executable = job.arguments.shift() ?? "";
  };
  return { element: labelled(what, input, "One on each line. No shell reads them."), input, apply };
}

/** The values of a sweep with one name, unless they cannot be shown as lines. @param {Axis} axis */
function listed({ names, values: { list, range } }) {
  const count = range ? Math.floor((range.end - range.start) / range.step) + 1 : 0;
  const nth = (/** @type {number} */ place) => String((range?.start ?? 0) + place * (range?.step ?? 0));
  const all =
    list ?? (count <= LISTED && !range?.width ? Array.from({ length: count }, (_, place) => nth(place)) : null);
  const isPlain = (/** @type {string} */ value) => value.trim() !== "" && !/[\r\n]/.test(value);
  return names.length === 1 && !names[0].startsWith("#") && all?.every(isPlain) ? all : null;
}

/** @param {Spec} spec @returns {Setting[]} */
function sweeps(spec) {
  return (spec.sweep ?? [{ names: [""], values: { list: [] } }]).flatMap((axis, place) => {
    const values = listed(axis);
    if (!values) return [];
    const input = control("textarea", { name: `values.${axis.names[0]}`, rows: 3 }, values.join("\n"));
    const label = ["Values of ", theirs(`{${axis.names[0]}}`)];
    const apply = (/** @type {Spec} */ job, /** @type {string} */ text) => {
      if (!spec.sweep && lines(text).length === 0) return;
      job.sweep ??= [];
      job.sweep[place] = { names: axis.names, values: { list: lines(text) } };
    };
    return { element: labelled(label, input, "One job for each line, with the line in that place."), input, apply };
  });
}

/** @param {Spec} spec @returns {Setting[]} */
function numbers(spec) {
  return NUMBERS.map(([key, label, unit]) => {
    const start = spec[key] === undefined ? "" : String(spec[key] / unit);
    const input = control("input", { type: "number", name: key, min: 0, step: key === "retries" ? 1 : "any" }, start);
    const apply = (/** @type {Spec} */ job, /** @type {string} */ text) => {
      job[key] = text === "" ? undefined : key === "memory" ? Math.ceil(Number(text) * unit) : Number(text) * unit;
      if (key === "memory") Object.assign(job, { limits: { ...job.limits, memory: job.memory }, auto_memory: false });
    };
    return { element: labelled(label, input), input, apply };
  });
}

/** Only what the reader edits is changed in the earlier descriptions. @param {View} view @param {Spec[]} earlier */
export function commandForm(view, earlier = [SHELL_CODE]) {
  const [first] = earlier;
  const own = earlier.length === 1 ? [command(first) ?? [], sweeps(first)].flat() : [];
  const needs = numbers(first);
  const shown = new Map([...own, ...needs].map((setting) => [setting, setting.input.value]));
  const files = control("input", { type: "file", name: "files", multiple: true });
  const name = control("input", { type: "text", name: "batch.name" });
  const build = async (/** @type {(text: string) => void} */ say) => {
    const inputs = await upload(view, files, say);
    const change = (/** @type {Spec} */ job) => {
      for (const [{ input, apply }, start] of shown) if (input.value !== start) apply(job, input.value);
      const braced = inputs.find((input) => /[{}]/.test(input.name));
      if (braced && job.sweep) throw new Error(`the braces in ${braced.name} would be taken for a value; rename it`);
      const kept = (job.inputs ?? []).filter((old) => inputs.every((input) => input.name !== old.name));
      // A new script may name the job's index, which reuse must then respect.
      const ignores_index = inputs.length === 0 && job.ignores_index;
      const settings = Object.entries(job).filter(([key]) => !GOAL.includes(key));
      return { ...Object.fromEntries(settings), inputs: [...kept, ...inputs], ignores_index };
    };
    return { jobs: structuredClone(earlier).map(change), name: name.value.trim() || null };
  };
  const inputs = first.inputs?.length ?? 0;
  const hint = `Each job gets a copy${inputs > 0 ? `, beside the earlier ${counted(inputs, "input")}. One of the same name replaces it` : ""}.`;
  const fields = [
    own.map((setting) => setting.element),
    first !== SHELL_CODE && h("p.muted", {}, "What is not shown here stays as it was."),
    labelled("Files", files, hint),
    h(
      "div.numbers",
      {},
      needs.map((setting) => setting.element),
    ),
    labelled("A name for the batch", name),
  ];
  return batchForm(view, "batches", fields, build);
}
