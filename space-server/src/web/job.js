// One job.

import { jobActions } from "./actions.js";
import { download, get, inSpace, kept, Refusal, send } from "./api.js";
import { held, version } from "./batch.js";
import { h } from "./dom.js";
import { clock, counted, duration, secondsBetween, size } from "./format.js";
import { readings } from "./health.js";
import {
  attemptTone,
  badge,
  card,
  choices,
  empty,
  heading,
  jobBadge,
  link,
  notice,
  reusedBadge,
  table,
  theirs,
  tiles,
  valuesOf,
  waiting,
} from "./parts.js";
import { fileLink, previews } from "./previews.js";
import { shellLine } from "./shell.js";

const TAIL_BYTES = 64 << 10;
const FILES = 200;
// biome-ignore lint/suspicious/noControlCharactersInRegex: it finds a terminal's colour codes
const TERMINAL_CODES = /\u001b\[[0-9;?]*[A-Za-z]/g;

/** Asking for a running job's output has its taker send it. @param {string} path */
async function tail(path) {
  try {
    const response = await send("GET", path, { headers: { range: `bytes=-${TAIL_BYTES}` } });
    const bytes = Number(response.headers.get("content-range")?.split("/")[1] ?? 0);
    return { text: (await response.text()).replace(TERMINAL_CODES, ""), bytes };
  } catch (error) {
    if (error instanceof Refusal && error.status === 416) return { text: "", bytes: 0 };
    throw error;
  }
}

/** Puts each element on a line of its own. The text is never parsed as markup. @param {string} xml */
export function indented(xml) {
  let depth = 0;
  const lines = xml.trim().split(/(?<=>)\s*(?=<)/);
  const indent = (/** @type {string} */ line) => {
    if (line.startsWith("</")) depth = Math.max(0, depth - 1);
    const result = "  ".repeat(depth) + line;
    if (!/^<[/?!]|\/>$|<\//.test(line)) depth += 1;
    return result;
  };
  return lines.map(indent).join("\n");
}

/** @param {string} path */
async function description(path) {
  const tuple = await (await send("GET", path, { headers: { accept: "application/xml" } })).text();
  return indented(/<JSDL>(.*)<\/JSDL>/s.exec(tuple)?.[1] ?? tuple);
}

/** @param {Attempt} attempt */
function attemptItem(attempt) {
  const facts = [
    "On ",
    theirs(attempt.taker, 60),
    attempt.site_job_id && [" as ", theirs(attempt.site_job_id, 40)],
    `, from ${clock(attempt.taken, true)} for ${duration(secondsBetween(attempt.taken, attempt.ended))}`,
    attempt.resumed_from !== undefined && `, from the checkpoint of attempt ${attempt.resumed_from}`,
  ];
  const end = attempt.ended ? (attempt.reason ?? "succeeded") : "under way";
  return h(
    "li",
    {},
    badge(attemptTone(!attempt.ended, attempt.cause), `Attempt ${attempt.number}`),
    h(
      "div",
      {},
      h("strong", {}, theirs(end, 600)),
      h("small.reason", {}, facts),
      attempt.sensors && h("small.reason", {}, readings(attempt.sensors)),
      attempt.stderr_end && h("pre.excerpt", {}, attempt.stderr_end),
    ),
  );
}

/** @param {View} view @param {Job} job */
function fileList(view, job) {
  const files = Object.entries(job.files);
  if (files.length === 0)
    return empty("No files", job.status === "DONE" ? "The job has left none." : "Its files arrive when it ends.");
  return [
    table(files.slice(0, FILES), [
      ["Name", "", ([name]) => fileLink(view, job, name)],
      ["Size", "number", ([, content]) => size(content.size)],
    ]),
    files.length > FILES &&
      h(
        "p.muted",
        {},
        `\`space fetch ${job.batch}.${job.index} --into DIR\` saves all ${counted(files.length, "file")}.`,
      ),
  ];
}

/**
 * The job as its last attempt got it. That is refused if its inputs from other steps are gone, or not there yet.
 * @param {string} path @returns {Promise<Spec>}
 */
async function specAsRun(path) {
  try {
    return await get(`${path}/spec`, { as_run: "true" });
  } catch (error) {
    if (error instanceof Refusal && !error.mayPass) return get(`${path}/spec`);
    throw error;
  }
}

/** @param {string} id @param {number} index @param {Spec} spec */
function commandCard(id, index, spec) {
  const line = shellLine(spec, index);
  const isApplication = !spec.executable && !spec.executables;
  const remark = [
    isApplication && "Each site has its own command for this application. ",
    h("code", {}, `space reproduce ${id}`),
    " writes the job's inputs, and a script that runs it.",
  ];
  return line && card("Command", [h("pre.command", { tabindex: 0 }, line), h("p.muted", {}, remark)]);
}

/** @type {Page} */
export async function jobPage(view) {
  /** @type {Job} */
  const job = await view.get(`jobs/${encodeURIComponent(view.id)}`, { data: "true" });
  const id = `${job.batch}.${job.index}`;
  const [path, key] = [inSpace(view.space, `jobs/${id}`), version(job, job.status === "DONE")];
  const wanted = view.query.get("stream") ?? (job.outcome === "FAILED" && job.stderr?.size ? "stderr" : "stdout");
  const stream = wanted === "stderr" ? "stderr" : "stdout";
  const isQueued = job.status === "NEW" || job.status === "WAITING";
  /** @type {[{ text: string, bytes: number }, string, Spec, { groups: WaitingGroup[] }]} */
  const [output, jsdl, spec, why] = await Promise.all([
    kept(view, "output", stream + key, () => tail(`${path}/${stream}`)),
    kept(view, "jsdl", String(job.attempts), () => description(path)),
    kept(view, "spec", String(job.attempts), () => specAsRun(path)),
    job.status !== "DONE" ? view.get(`batches/${id}/why`) : { groups: [] },
  ]);
  const drawPreviews = await kept(view, "previews", key, () => previews(view, job));
  const isHeld = held(why.groups) > 0;
  const state = {
    unfinished: Number(job.status !== "DONE"),
    toRetry: Number(job.outcome === "FAILED" || job.outcome === "SKIPPED"),
    isHeld,
    mayHold: isQueued && !isHeld,
  };
  const silence =
    job.status === "DONE"
      ? "The job wrote nothing here."
      : isQueued
        ? "The job has not started."
        : "Output shows here while the job runs.";
  const dropped = job[stream]?.dropped;
  const draw = () => [
    heading(
      ["Job ", theirs(job.id, 60)],
      [
        jobBadge(job),
        job.reused && reusedBadge(),
        link(view.link(`batches/${job.batch}`), `Batch ${job.batch}`),
        h("span", {}, valuesOf(job, 200)),
      ],
      jobActions(view, id, state),
    ),
    job.reason && notice(job.outcome === "FAILED" ? "failed" : "dropped", theirs(job.reason, 2000)),
    why.groups.length > 0 && card("Why it waits", waiting(view, why.groups)),
    job.status === "DONE" &&
      tiles([
        ["Exit code", String(job.exit_code ?? "–")],
        ["Run time", duration(job.run_seconds)],
        ["CPU time", duration(job.cpu_seconds)],
        ["Peak memory", size(job.peak_memory)],
        ["Attempts", String(job.attempts)],
      ]),
    card(
      "Output",
      [
        output.text
          ? h("pre.output", { tabindex: 0, "data-follow": true, "data-key": stream }, output.text)
          : empty("No output", silence),
        output.bytes > TAIL_BYTES && h("p.muted", {}, `This is the last ${size(TAIL_BYTES)} of ${size(output.bytes)}.`),
        dropped ? h("p.muted", {}, `Its taker cut off a further ${size(dropped)}.`) : null,
      ],
      h(
        "div.filters",
        {},
        choices(
          view,
          "stream",
          "Which stream",
          [
            ["stdout", "stdout"],
            ["stderr", "stderr"],
          ],
          stream,
        ),
        output.bytes > 0 && h("a.button", { href: download(`${path}/${stream}`), download: true }, "Download"),
      ),
    ),
    drawPreviews().length > 0 && card("Previews", h("div.previews", {}, drawPreviews())),
    spec.service === undefined && commandCard(id, job.index, spec),
    h(
      "div.pair",
      { "data-key": "past" },
      card(
        "Attempts",
        job.history.length
          ? h("ul.groups", {}, job.history.toReversed().map(attemptItem))
          : empty(
              "No attempts",
              job.reused
                ? "It has the result of an earlier job that was given the same."
                : "No taker has had this job.",
            ),
      ),
      card("Files", fileList(view, job)),
    ),
    card("JSDL", h("pre.source", { tabindex: 0 }, jsdl)),
  ];
  return { title: `Job ${id}`, draw };
}
