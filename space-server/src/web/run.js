// How a batch has run. The dashboard and the report both show this.

import { stacked, ticks } from "./charts.js";
import { h } from "./dom.js";
import { clock, counted, duration, failureRate, short, whole } from "./format.js";
import { graph } from "./graph.js";
import {
  badge,
  bar,
  batchBadge,
  card,
  empty,
  finish,
  heading,
  link,
  notice,
  progress,
  table,
  theirs,
  tiles,
} from "./parts.js";
import { timelineCard } from "./timeline.js";

const BARS = 28;

/** @type {Record<string, string>} */
const BLAME = { start: "The site could not start it", staging: "Staging failed", lost: "Its taker was lost" };

/** @param {Scene} scene @param {FailureGroup} group */
function failureGroup(scene, group) {
  const stderr = group.first.history.findLast((attempt) => attempt.taker === group.first.taker)?.stderr_end;
  const takers = group.takers.map(({ taker, jobs }, place) => [
    place > 0 && ", ",
    theirs(taker ?? "others", 40),
    ` (${whole(jobs)})`,
  ]);
  const examples = group.examples.map((id, place) => [place > 0 && ", ", link(scene.jobLink(id), id)]);
  const blame = BLAME[group.cause ?? ""];
  return h(
    "li",
    { "data-key": group.reason },
    badge("failed", counted(group.jobs, "job")),
    h(
      "div",
      {},
      h("strong", {}, theirs(group.reason, 400)),
      h(
        "small.reason",
        {},
        blame && `${blame}. `,
        group.first.taker && ["On ", takers, ". "],
        group.jobs > 1 ? "Jobs " : "Job ",
        examples,
        group.jobs > examples.length && " and more",
        group.first.step && [
          group.jobs > 1 ? ", the first in the step " : ", in the step ",
          theirs(group.first.step, 60),
        ],
        ".",
      ),
      stderr && h("pre.excerpt", {}, stderr.split("\n").slice(-4).join("\n")),
    ),
  );
}

/** @param {Timeline["run_times"]} classes */
function histogram(classes) {
  if (classes.length === 0) return empty("No run times yet", "They show once the first job has ended.");
  const ratio = Math.log(classes[0].to_seconds / classes[0].from_seconds);
  const place = (/** @type {number} */ seconds) => Math.round(Math.log(seconds / classes[0].from_seconds) / ratio);
  const spanned = place(classes[classes.length - 1].to_seconds);
  const [each, margin] = [Math.ceil(spanned / BARS), Math.max(0, Math.floor((12 - spanned) / 2))];
  const bars = Math.ceil(spanned / each) + 2 * margin;
  const bound = (/** @type {number} */ edge) =>
    duration(classes[0].from_seconds * Math.exp((edge - margin) * each * ratio));
  const series = /** @type {const} */ (["succeeded", "failed"]).map((tone) => {
    const values = Array(bars).fill(0);
    for (const entry of classes) values[margin + Math.floor(place(entry.from_seconds) / each)] += entry[tone];
    return { label: tone === "failed" ? "Failed" : "Succeeded", tone, values };
  });
  const step = (/** @type {number} */ edge) => `${bound(edge)} to ${bound(edge + 1)}`;
  return stacked(series, { label: "Runs by their time", step, ticks: ticks((at) => bound(at * bars)), gap: 0.08 });
}

/** The slowest first. @param {SiteTimeline[]} sites */
function siteTable(sites) {
  if (sites.length === 0) return empty("No site has run a job yet", "Their speeds and failures are compared here.");
  const sorted = sites.toSorted((a, b) => (b.mean_seconds ?? 0) - (a.mean_seconds ?? 0));
  return table(sorted, [
    ["Site", "", (site) => theirs(site.name ?? "All others", 40)],
    ["Attempts", "number", (site) => whole(site.attempts)],
    ["Failed", "number", failureRate],
    ["Mean run", "number", (site) => duration(site.mean_seconds)],
    [
      "",
      "wide meter",
      (site) => bar([["running", site.mean_seconds ?? 0]], sorted[0].mean_seconds ?? 1, "Beside the slowest"),
    ],
  ]);
}

/** @param {Run} run @param {Child} actions */
export function runHeading({ status, timeline }, actions) {
  const facts = [
    batchBadge(status),
    status.name && h("span", {}, `Batch ${status.batch}`),
    h("span", {}, counted(status.jobs, "job"), status.steps ? ` in ${counted(status.steps, "step")}` : null),
    h("span", {}, "by ", theirs(status.owner, 40), `, ${clock(status.created)}`),
    status.open && h("span", {}, "open for more jobs"),
    status.max_running ? h("span", {}, `at most ${whole(status.max_running)} at once`) : null,
    status.deadline && h("span", {}, `due ${clock(status.deadline)}`),
    (status.cost > 0 || status.budget !== undefined) &&
      h("span", {}, `cost ${short(status.cost)}`, status.budget !== undefined && ` of ${short(status.budget)}`),
  ];
  const [time, remark] = finish(status);
  const dropped = status.cancelled + status.skipped;
  return [
    heading(status.name ? theirs(status.name) : `Batch ${status.batch}`, facts, actions),
    h(
      "div.overall",
      { "data-key": "progress" },
      progress(status),
      h("span", {}, `${Math.floor((100 * status.done) / Math.max(1, status.jobs))}%`),
    ),
    tiles([
      [
        "Queued",
        whole(status.new + status.waiting),
        "queued",
        status.waiting ? `${whole(status.waiting)} waiting` : "",
      ],
      [
        "With takers",
        whole(status.submitted),
        "running",
        status.running < status.submitted ? `${whole(status.running)} started` : "",
      ],
      ["Succeeded", whole(status.succeeded), "succeeded"],
      ["Failed", whole(status.failed), "failed", dropped ? `${whole(dropped)} not run` : ""],
      status.done === status.jobs && !status.open
        ? ["Ran for", duration(timeline.seconds)]
        : ["Expected finish", time, "", remark],
    ]),
    status.out_of_reach && notice("waiting", theirs(status.out_of_reach, 600)),
    status.advice && notice("waiting", theirs(status.advice, 600)),
  ];
}

/** @param {Scene} scene @param {Run} run */
export function runCards(scene, run) {
  const { status, failures, timeline, steps } = run;
  return [
    failures.length > 0 &&
      card(
        "Failures",
        h(
          "ul.groups",
          {},
          failures.map((group) => failureGroup(scene, group)),
        ),
      ),
    status.steps && steps ? card("Workflow", graph(scene, steps.steps, status.steps)) : null,
    timelineCard(scene, run),
    h(
      "div.pair",
      { "data-key": "times" },
      card("Run times", histogram(timeline.run_times)),
      card("Sites", siteTable(timeline.sites)),
    ),
  ];
}
