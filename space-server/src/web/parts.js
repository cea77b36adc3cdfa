// The small pieces that pages are made of.

import { h, svg } from "./dom.js";
import { clock, counted, cut, duration, whole } from "./format.js";

/** @param {string} title @param {Child} body @param {Child} [controls] */
export function card(title, body, controls) {
  return h("section.card", { "data-key": title }, h("header", {}, h("h2", {}, title), controls), body);
}

/** @param {Child} title @param {Child} facts @param {Child} [actions] */
export function heading(title, facts, actions) {
  const text = h("div", {}, h("h1", { tabindex: -1 }, title), h("p.facts", {}, facts));
  return h("div.heading", { "data-key": "heading" }, text, h("div.actions", {}, actions));
}

/** @param {[label: string, value: string, tone?: string, remark?: string][]} items */
export function tiles(items) {
  const tile = (/** @type {typeof items[0]} */ [label, value, tone, remark]) =>
    h(
      "div",
      {},
      h("dt", {}, tone && h(`span.dot.${tone}`), label),
      h("dd", {}, value, remark && h("small", {}, remark)),
    );
  return h("dl.tiles", {}, items.map(tile));
}

/** @param {string} title @param {Child} advice @param {string} [command] */
export function empty(title, advice, command) {
  return h("div.empty", {}, h("strong", {}, title), h("p", {}, advice), command && h("code", {}, command));
}

/** @param {string} tone @param {Child} text */
export function notice(tone, text) {
  return h(`p.notice.${tone}`, {}, text);
}

/** @param {string} tone @param {string} text */
export function badge(tone, text) {
  return h(`span.badge.${tone}`, {}, text);
}

/** Text from a user, which must not reorder the text around it. @param {string} text */
export function theirs(text, most = 200) {
  return h("bdi", { title: text.length > most && cut(text, 2000) }, cut(text, most));
}

/** @param {string | null} href @param {Child} text */
export function link(href, text) {
  return href ? h("a", { href }, text) : h("span", {}, text);
}

/** @param {Scene} scene @param {string} name @param {string} label @param {[value: string, label: string][]} options */
export function choices(scene, name, label, options, chosen = scene.query.get(name) ?? "") {
  const option = (/** @type {string[]} */ [value, text]) =>
    h("a", { href: scene.vary({ [name]: value, after: null }), "aria-current": value === chosen && "true" }, text);
  return h("nav.choices", { "aria-label": label }, options.map(option));
}

/**
 * A column's classes are "number", to align it, and "wide", to leave it out on a phone.
 * @template T @param {T[]} items @param {[title: Child, classes: string, cell: (item: T) => Child][]} columns
 * @param {(item: T) => string | number} [key]
 */
export function table(items, columns, key) {
  const head = columns.map(([title, classes]) => h("th", { scope: "col", class: classes }, title));
  const cells = (/** @type {T} */ item) => columns.map(([, classes, cell]) => h("td", { class: classes }, cell(item)));
  const rows = items.map((item) => h("tr", { "data-key": key?.(item) }, cells(item)));
  return h("div.scroll", {}, h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, rows)));
}

/** @param {[tone: string, amount: number][]} shares @param {number} total @param {string} label */
export function bar(shares, total, label) {
  let from = 0;
  const parts = shares.map(([tone, amount]) => {
    const [x, width] = [from, Math.min(100, (100 * amount) / Math.max(total, 1e-9))];
    from += width;
    return svg("rect", { class: tone, x: `${x}%`, width: `${width}%`, height: "100%" });
  });
  return svg("svg", { class: "bar", role: "img", "aria-label": label }, parts);
}

/** @param {Counts} counts @returns {[tone: string, amount: number][]} */
export function shares(counts) {
  return [
    ["succeeded", counts.succeeded],
    ["failed", counts.failed],
    ["dropped", counts.cancelled + counts.skipped],
    ["running", counts.submitted],
  ];
}

/** @param {BatchStatus} status */
export function progress(status) {
  return bar(shares(status), status.jobs, `${whole(status.done)} of ${counted(status.jobs, "job")} done`);
}

/** @param {BatchStatus} status */
export function batchBadge(status) {
  if (status.done < status.jobs) {
    if (status.submitted > 0) return badge("running", "Running");
    if (status.blocked) return badge("waiting", status.blocked.startsWith("on hold") ? "On hold" : "Stuck");
    return badge("queued", "Queued");
  }
  if (status.open) return badge("queued", "Open");
  if (status.succeeded + (status.handled ?? 0) === status.jobs) return badge("succeeded", "Succeeded");
  return status.failed > 0 ? badge("failed", "Failed") : badge("dropped", status.cancelled ? "Cancelled" : "Skipped");
}

/** @param {BatchStatus} status @returns {[time: string, remark: string]} */
export function finish(status) {
  const seconds = status.finish_seconds;
  if (status.open) return ["Not known", ""];
  if (status.done === status.jobs) return ["Done", ""];
  if (seconds === null) return ["Not known", ""];
  return [clock(Date.now() + 1000 * seconds), `in ${duration(Math.ceil(seconds))}`];
}

/** @type {Record<string, [tone: string, text: string]>} */
const JOB_STATES = {
  WAITING: ["waiting", "Waiting"],
  NEW: ["queued", "Queued"],
  SUBMITTED: ["running", "With taker"],
  SUCCEEDED: ["succeeded", "Succeeded"],
  FAILED: ["failed", "Failed"],
  CANCELLED: ["dropped", "Cancelled"],
  SKIPPED: ["dropped", "Skipped"],
};

/** @param {Job} job */
export function jobBadge(job) {
  return badge(...(JOB_STATES[job.outcome ?? job.status] ?? ["dropped", job.status]));
}

export function reusedBadge() {
  return badge("queued", "Reused");
}

/** @param {Job} job */
export function stateCell(job) {
  return [jobBadge(job), job.reused && [" ", reusedBadge()]];
}

/** @param {Scene} scene @param {Job} job */
export function idCell(scene, job) {
  return link(scene.jobLink(`${job.batch}.${job.index}`), theirs(job.id, 24));
}

/** @param {boolean} isUnderWay @param {string | null | undefined} cause */
export function attemptTone(isUnderWay, cause) {
  if (isUnderWay) return "running";
  if (!cause) return "succeeded";
  return ["released", "cancelled", "superseded"].includes(cause) ? "dropped" : "failed";
}

/** @param {Job} job */
export function valuesOf(job, most = 60) {
  const pair = (/** @type {string[]} */ [name, value]) =>
    h("span.value", {}, name && h("small", {}, theirs(name, 30), " "), theirs(value, most));
  const names = [job.step, job.name].filter((name, place) => name && (place === 0 || name !== job.step));
  return [names.map((name) => h("span.step", {}, theirs(name ?? "", most))), Object.entries(job.values).map(pair)];
}

/** @param {Scene} scene @param {Job[]} jobs */
export function jobRows(scene, jobs) {
  return table(
    jobs,
    [
      ["Job", "tight", (job) => idCell(scene, job)],
      ["State", "tight", stateCell],
      ["Values", "", (job) => [valuesOf(job), job.reason && h("small.reason", {}, theirs(job.reason))]],
      ["Taker", "wide", (job) => (job.taker ? theirs(job.taker, 30) : "–")],
      ["Attempts", "number wide", (job) => job.attempts],
      ["Run time", "number wide", (job) => duration(job.run_seconds)],
    ],
    (job) => job.index,
  );
}

/** @param {Scene} scene @param {WaitingGroup[]} groups */
export function waiting(scene, groups) {
  const item = (/** @type {WaitingGroup} */ group) =>
    h(
      "li",
      {},
      badge(group.fits ? "queued" : "waiting", counted(group.jobs, "job")),
      h(
        "div",
        {},
        theirs(group.reason, 600),
        h(
          "small.reason",
          {},
          group.start_seconds !== null && `Expected to start in ${duration(Math.ceil(group.start_seconds))}. `,
          group.jobs > 1 && ["The first is ", link(scene.jobLink(group.first), group.first), "."],
        ),
      ),
    );
  return h("ul.groups", {}, groups.slice(0, 10).map(item));
}
