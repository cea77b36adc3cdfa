// What the forms that start work have in common.

import { inSpace, Refusal, send } from "./api.js";
import { h } from "./dom.js";
import { theirs } from "./parts.js";

/** The keys of a goal. They stay in a description after its batch's goal was removed, and must not bring it back. */
export const GOAL = ["deadline", "probability", "budget"];

let ids = 0;

/** @param {string} tag @param {Attributes} attributes @param {string} [value] @param {Child} [children] */
export function control(tag, attributes, value = "", children = null) {
  const element = /** @type {HTMLInputElement} */ (h(tag, { id: `control-${++ids}`, ...attributes }, children));
  if (attributes.type !== "file") element.value = value;
  return element;
}

/** @param {[value: string, label: string][]} options @param {Attributes} attributes @param {string} chosen */
export function menu(options, attributes, chosen) {
  const option = (/** @type {string[]} */ [value, label]) => h("option", { value }, label);
  return control("select", attributes, chosen, options.map(option));
}

/** @param {Child} label @param {HTMLElement} input @param {Child} [hint] */
export function labelled(label, input, hint) {
  return h("div.field", {}, h("label", { for: input.id }, label), input, hint && h("small.muted", {}, hint));
}

/** @param {string} text */
export function lines(text) {
  return text.split("\n").filter((line) => line.trim() !== "");
}

/** @type {WeakMap<File, string>} */
const uploaded = new WeakMap();

/** Stores the files that were chosen. @param {View} view @param {HTMLInputElement} input @param {(text: string) => void} say */
export async function upload(view, input, say) {
  const stored = [];
  for (const file of Array.from(input.files ?? [])) {
    say(`Uploading ${file.name}…`);
    const path = inSpace(view.space, "files");
    const source = uploaded.get(file) ?? (await (await send("POST", path, { body: file })).json()).hash;
    uploaded.set(file, source);
    const isScript = (await file.slice(0, 2).text()) === "#!";
    stored.push({ name: file.name, source: isScript ? `${source}:755` : source });
  }
  return stored;
}

/**
 * A form that submits a batch and goes to its page. It is made once, so what was typed outlasts the page's updates.
 * @param {View} view @param {string} path @param {Child} fields @param {(say: (text: string) => void) => Promise<object>} build
 */
export function batchForm(view, path, fields, build) {
  const [status, failure] = [h("span.muted", { role: "status" }), h("p.failure", { role: "alert" })];
  const button = h("button.primary", { type: "submit" }, "Run");
  const say = (/** @type {string} */ text) => status.replaceChildren(text);
  // If no reply came, the batch may be there. The same key then gives that one and no second.
  let unanswered = { body: "", key: "" };
  const onsubmit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    button.setAttribute("disabled", "");
    failure.replaceChildren();
    try {
      const body = JSON.stringify(await build(say));
      if (unanswered.body !== body) unanswered = { body, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
      say("Submitting…");
      const headers = { "content-type": "application/json", "idempotency-key": unanswered.key };
      const { batch } = await (await send("POST", inSpace(view.space, path), { body, headers })).json();
      location.hash = view.link(`batches/${batch}?results=first`);
    } catch (error) {
      if (error instanceof Refusal && !error.mayPass) unanswered = { body: "", key: "" };
      failure.replaceChildren(theirs(/** @type {Error} */ (error).message, 1000));
      say("");
      button.removeAttribute("disabled");
    }
  };
  const runs = view.mayChange
    ? [button, h("span.muted", {}, "as ", theirs(view.user, 40)), status]
    : h("span.muted", {}, "A viewer cannot start work.");
  return h("form.form", { onsubmit, "data-key": `form-${++ids}` }, fields, failure, h("div.actions", {}, runs));
}
