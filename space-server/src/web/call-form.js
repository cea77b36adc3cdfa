// The form that is made from a service's signature.

import { h } from "./dom.js";
import { counted } from "./format.js";
import { batchForm, control, GOAL, labelled, lines, menu, upload } from "./forms.js";
import { theirs } from "./parts.js";

/** What the server sets from the service and the arguments, and the goal, which was the earlier batch's alone. */
const NO_SETTINGS = ["application", "application_version", "service", "arguments", "sweep", "inputs", ...GOAL];

/** @param {unknown} value */
function textOf(value) {
  return typeof value === "string" ? value : value === undefined ? "" : JSON.stringify(value);
}

/** @param {Service} service */
export function titleOf({ name, version }) {
  return version ? `${name}@${version}` : name;
}

/** @param {Field} field */
export function typeOf({ type, list, min, max }) {
  const bounds = [min !== undefined && `at least ${min}`, max !== undefined && `at most ${max}`];
  return [list ? `list of ${type}` : type, ...bounds].filter(Boolean).join(", ");
}

/** The controls for one value. @param {View} view @param {Field} field @param {unknown} earlier */
function oneValue(view, field, earlier) {
  const start = textOf(earlier ?? field.default);
  if (field.type === "file") {
    const chooser = control("input", { type: "file", name: field.name, multiple: field.list });
    const placeholder = "or data:NAME, job:12.1/FILE or a URL";
    const named = control("input", { type: "text", placeholder, "aria-label": `${field.name} by its name` });
    const kept = [earlier ?? []].flat().flatMap((file) => /** @type {{ name?: string }} */ (file).name ?? []);
    const read = async (/** @type {(text: string) => void} */ say) => {
      const names = field.list ? named.value.split(",").filter((name) => name.trim()) : lines(named.value);
      const files = [...(await upload(view, chooser, say)), ...names.map((name) => name.trim())];
      if (!field.list && files.length > 1) throw new Error(`${field.name} has both a file and a name; remove one`);
      return files.length === 0 ? earlier : field.list ? files : files[0];
    };
    const remark = kept.length > 0 && h("small.muted", {}, "Unless you choose another: ", theirs(kept.join(", ")));
    return { first: chooser, all: [chooser, named, remark], read };
  }
  const choices = field.type === "bool" ? ["true", "false"] : (field.choices ?? []).map(textOf);
  const isText = field.type === "string" && !field.list;
  const placeholder = field.list ? "Items with commas between them" : null;
  /** @type {[string, string][]} */
  const options = Array.from(new Set([start, ...choices]), (choice) => [choice, choice || "Choose…"]);
  const input =
    choices.length > 0 && !field.list
      ? menu(options, { name: field.name }, start)
      : control(isText ? "textarea" : "input", { name: field.name, type: "text", rows: 1, placeholder }, start);
  // A control changes a text's line ends, so one that was not edited is sent as it was.
  const shown = input.value;
  const read = async () => {
    const text = input.value === shown ? start : input.value;
    return text === "" && (!isText || choices.length > 0) ? undefined : text;
  };
  return { first: input, all: [input], read };
}

/** The controls for a sweep. @param {View} view @param {Field} field */
function manyValues(view, field) {
  const isFile = field.type === "file";
  const isNumber = ["int", "float"].includes(field.type) && !field.list;
  const chooser = isFile && control("input", { type: "file", multiple: true, "aria-label": `Files for ${field.name}` });
  const placeholder = `One ${isFile ? "name" : "value"} on each line${isNumber ? ", or a range such as 1-100" : ""}`;
  const attributes = { name: `${field.name}.values`, rows: 3, placeholder, "aria-label": `Values of ${field.name}` };
  const input = control("textarea", attributes);
  const read = async (/** @type {(text: string) => void} */ say) => {
    const files = chooser ? await upload(view, chooser, say) : [];
    return [...files.map((file) => (field.list ? [file] : file)), ...lines(input.value)];
  };
  return { all: [chooser, input], read };
}

/** One argument, with a choice among one value, a sweep, and the values of earlier calls. @param {View} view @param {Field} field @param {Arguments[]} calls */
function argument(view, field, calls) {
  const varies = new Set(calls.map((call) => JSON.stringify(call[field.name]))).size > 1;
  const [one, many] = [oneValue(view, field, varies ? undefined : calls[0]?.[field.name]), manyValues(view, field)];
  const parts = {
    one: h("div.stack", {}, one.all),
    many: h("div.stack", {}, many.all),
    earlier: h("p.muted", {}, "Each call keeps its own value."),
  };
  /** @type {[string, string][]} */
  const modes = [
    ["one", "One value"],
    ["many", "Several values"],
    ["earlier", "As before"],
  ];
  const showChosen = () => {
    for (const [name, part] of Object.entries(parts)) part.hidden = name !== mode.value;
  };
  const attributes = { name: `${field.name}.mode`, "aria-label": `How ${field.name} is given`, oninput: showChosen };
  const mode = menu(varies ? modes : modes.slice(0, 2), attributes, varies ? "earlier" : "one");
  showChosen();
  const label = h("label", { for: one.first.id }, field.name, " ", h("small.muted", {}, typeOf(field)));
  const help = field.help && h("small.muted", {}, theirs(field.help, 2000));
  const element = h("div.field", {}, h("header", {}, label, mode), Object.values(parts), help);
  return { name: field.name, element, varies, mode, one, many };
}

/** @param {View} view @param {Service} service */
function tableOfRows(view, service) {
  const header = service.inputs.map((field) => field.name).join(",");
  const text = control("textarea", { name: "table", rows: 4, placeholder: header });
  const saved = control("input", { type: "file", name: "table.file", accept: ".csv,.tsv,.txt" });
  const files = control("input", { type: "file", name: "table.files", multiple: true });
  const element = h(
    "details",
    {},
    h("summary", {}, "A table of rows"),
    h(
      "div.stack",
      {},
      labelled("Paste it", text, "Each row is a call. The header names arguments, which replace the values above."),
      labelled("Or choose a CSV file", saved),
      service.inputs.some((field) => field.type === "file") && labelled("The files that its cells name", files),
    ),
  );
  const read = async (/** @type {(text: string) => void} */ say) => {
    const file = saved.files?.[0];
    if (file && text.value.trim()) throw new Error("there is both a pasted table and a file; remove one");
    const decode = (/** @type {ArrayBuffer} */ bytes) => new TextDecoder("utf-8", { fatal: true }).decode(bytes);
    const refuse = () => Promise.reject(new Error("the table is not UTF-8 text; save it as CSV UTF-8, or paste it"));
    const table = file ? await file.arrayBuffer().then(decode).catch(refuse) : text.value;
    if (!file && !table.trim()) return {};
    const stored = await upload(view, files, say);
    return { table, files: Object.fromEntries(stored.map(({ name, source }) => [name, source])) };
  };
  return { element, read };
}

/** @param {View} view @param {Service} service @param {string[]} sites @param {Descriptions} [earlier] */
export function callForm(view, service, sites, earlier) {
  const calls = earlier?.calls ?? [];
  const fields = service.inputs.map((field) => argument(view, field, calls));
  const table = tableOfRows(view, service);
  const name = control("input", { type: "text", name: "batch.name" });
  const kept = Object.entries(earlier?.jobs[0] ?? {}).filter(([key]) => !NO_SETTINGS.includes(key));
  const settings = { ...Object.fromEntries(kept), ...(sites.length > 0 && { sites }) };
  const reuse = control("input", { type: "checkbox", checked: Boolean(earlier?.jobs[0].reuse) });
  const build = async (/** @type {(text: string) => void} */ say) => {
    /** @type {[Arguments, Arguments]} */
    const [given, sweep] = [{}, {}];
    for (const { name, mode, one, many } of fields) {
      if (mode.value === "one") given[name] = await one.read(say);
      if (mode.value === "many") sweep[name] = await many.read(say);
    }
    const asBefore = fields.filter(({ mode }) => mode.value === "earlier");
    const rows = calls.map((call) => Object.fromEntries(asBefore.map(({ name }) => [name, call[name]])));
    // Calls that differed only in a value which is now replaced would be the same.
    const isReduced = fields.some((field) => field.varies && !asBefore.includes(field));
    const different = isReduced ? Array.from(new Map(rows.map((row) => [JSON.stringify(row), row])).values()) : rows;
    const ownRows = await table.read(say);
    return {
      text: true,
      arguments: given,
      sweep,
      rows: calls.length === 0 || ("table" in ownRows && asBefore.length === 0) ? null : different,
      ...ownRows,
      name: name.value.trim() || null,
      settings: { ...settings, reuse: reuse.checked },
    };
  };
  return batchForm(
    view,
    `services/${encodeURIComponent(titleOf(service))}/batches`,
    [
      calls.length > 0 &&
        h("p.muted", {}, `The values come from the earlier batch, which has ${counted(calls.length, "call")}.`),
      fields.map((field) => field.element),
      fields.length > 0 && table.element,
      labelled("A name for the batch", name),
      h("label.check", {}, reuse, "Reuse my earlier results for the same arguments"),
    ],
    build,
  );
}
