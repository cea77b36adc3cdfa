// One batch.

import { jobActions } from "./actions.js";
import { download, inSpace } from "./api.js";
import { h } from "./dom.js";
import { sum } from "./format.js";
import { jobTable } from "./job-table.js";
import { card, waiting } from "./parts.js";
import { runCards, runHeading } from "./run.js";

/** @param {WaitingGroup[]} groups */
export function held(groups) {
  return sum(groups.filter((group) => group.reason.startsWith("on hold")).map((group) => group.jobs));
}

/** Changes whenever what is shown of these jobs may have. @param {object} state @param {boolean} isDone */
export function version(state, isDone) {
  return isDone ? JSON.stringify(state) : String(Math.random());
}

/** @type {Page} */
export async function batch(view) {
  /** @type {BatchStatus} */
  const status = await view.get(`batches/${encodeURIComponent(view.id)}`);
  const path = `batches/${status.batch}`;
  /** @type {[{ groups: FailureGroup[] }, Timeline, Run["steps"], { groups: WaitingGroup[] }]} */
  const [failures, timeline, steps, why] = await Promise.all([
    status.failed > 0 ? view.get(`${path}/failures`) : { groups: [] },
    view.get(`${path}/timeline`),
    status.steps ? view.get(`${path}/steps`) : null,
    status.new + status.waiting + status.submitted > status.running ? view.get(`${path}/why`) : { groups: [] },
  ]);
  // A retry can end with the same counts between two looks, and only the timeline shows that.
  const key = version({ ...status, seconds: timeline.seconds }, status.done === status.jobs);
  const drawJobs = await jobTable(view, status, key);
  const run = { status, failures: failures.groups, timeline, steps };
  const state = {
    unfinished: status.jobs - status.done,
    toRetry: Math.max(0, status.failed + status.skipped - (status.handled ?? 0)),
    isHeld: held(why.groups) > 0,
    mayHold: status.new + status.waiting > held(why.groups),
  };
  const draw = () => [
    runHeading(run, [
      status.done > 0 &&
        h("a.button", { href: download(inSpace(view.space, `${path}/archive`)), download: true }, "Download all"),
      view.mayChange &&
        view.user === status.owner &&
        !status.steps &&
        h("a.button", { href: view.link(`submit/${status.batch}`) }, "Run again"),
      h("a.button", { href: download(inSpace(view.space, `${path}/report`)), download: true }, "Report"),
      jobActions(view, String(status.batch), state),
    ]),
    why.groups.length > 0 && card("Why jobs wait", waiting(view, why.groups)),
    // Whoever comes from a form is after the answers.
    view.query.has("results") ? [drawJobs(), runCards(view, run)] : [runCards(view, run), drawJobs()],
  ];
  return { title: `Batch ${status.batch}`, draw };
}
