// A batch's jobs, a page at a time, and the search among them. To sort or plot them, it loads many at once.

import { kept } from "./api.js";
import { h } from "./dom.js";
import { counted, whole } from "./format.js";
import { columnsOf, rowOf, sorted } from "./job-columns.js";
import { plot } from "./job-plot.js";
import { card, choices, empty, notice, table, theirs } from "./parts.js";

const PAGE = 25;
/** The most jobs that are sorted or plotted, and the most requests made for them. */
const [MOST_JOBS, MOST_REQUESTS] = [10000, 50];
/** While a batch of over a thousand jobs runs, they are loaded for that only this often, in milliseconds. */
const RELOAD = 15000;
const STATUSES = ["NEW", "WAITING", "SUBMITTED"];

/** @typedef {{ rows: Row[], next: string | null, isSearching?: boolean, failure?: string }} Listing */

/** The server looks at a few thousand jobs for each request. @param {View} view @param {Changes} query @param {Listing} found */
async function searchOn(view, query, found) {
  const isWanted = () => view.isCurrent() && view.kept.get("jobs")?.value === found;
  let drawn = Date.now();
  try {
    do {
      /** @type {JobList} */
      const page = await view.get("jobs", { ...query, after: found.next, max: PAGE - found.rows.length });
      found.rows.push(...page.jobs.map(rowOf));
      found.next = page.next;
      if (Date.now() - drawn > 300 && isWanted()) {
        drawn = Date.now();
        view.choose({});
      }
    } while (found.next !== null && found.rows.length < PAGE && isWanted());
  } catch (error) {
    found.failure = /** @type {Error} */ (error).message;
  }
  found.isSearching = false;
  if (isWanted()) view.choose({});
}

/** @param {View} view @param {Changes} query @returns {Promise<Listing> | Listing} */
function loadPage(view, query) {
  if (!query.search)
    return view
      .get("jobs", query)
      .then((/** @type {JobList} */ page) => ({ rows: page.jobs.map(rowOf), next: page.next }));
  const found = { rows: [], next: /** @type {string | null} */ (query.after), isSearching: true };
  searchOn(view, query, found);
  return found;
}

/** @param {View} view @param {Changes} query */
async function loadMany(view, query) {
  /** @type {Listing} */
  const found = { rows: [], next: null };
  for (let requests = 0; requests < MOST_REQUESTS && found.rows.length < MOST_JOBS && view.isCurrent(); requests++) {
    /** @type {JobList} */
    const page = await view.get("jobs", { ...query, after: found.next, max: MOST_JOBS - found.rows.length });
    found.rows.push(...page.jobs.map(rowOf));
    found.next = page.next;
    if (page.next === null) break;
  }
  return found;
}

/** A link that sorts by this column, or the other way round if it does so already. @param {View} view @param {Column} column */
function sortingTitle(view, { key, title }) {
  const [isSorted, isDescending] = [view.query.get("sort") === key, view.query.has("descending")];
  const href = view.vary({ sort: key, descending: isSorted && !isDescending ? 1 : null, after: null });
  const arrow = h(
    "span",
    { role: "img", "aria-label": isDescending ? "descending" : "ascending" },
    isDescending ? " ↓" : " ↑",
  );
  return h("a.sorts", { href, "aria-current": isSorted && "true" }, theirs(title, 30), isSorted && arrow);
}

/** The page of many loaded jobs that follows the job `after`. @param {View} view @param {Row[]} rows @param {Column[]} columns */
function pageOf(view, rows, columns) {
  const column = columns.find(({ key }) => key === view.query.get("sort"));
  const all = column ? sorted(rows, column, view.query.has("descending")) : rows;
  const id = (/** @type {Row} */ { job }) => `${job.batch}.${job.index}`;
  const first = all.findIndex((row) => id(row) === view.query.get("after")) + 1;
  return { rows: all.slice(first, first + PAGE), next: first + PAGE < all.length ? id(all[first + PAGE - 1]) : null };
}

/** Says which jobs the order and the plot cover. @param {Listing} list */
function coverage({ rows, next }) {
  if (next === null) return h("p.muted", {}, `Sorting and plotting cover all ${counted(rows.length, "job")}.`);
  return notice("waiting", [
    `Sorting and plotting cover only the first ${counted(rows.length, "job")}, up to job ${next}, and never more than `,
    `${whole(MOST_JOBS)}. Narrow them with a search or a filter, or use `,
    h("code", {}, `space jobs ${next.split(".")[0]} --csv --stdout`),
    ".",
  ]);
}

/** @param {View} view @param {BatchStatus} status @param {string} version */
export async function jobTable(view, status, version) {
  const [search, show, step, after] = ["search", "show", "step", "after"].map((name) => view.query.get(name));
  const which = STATUSES.includes(show ?? "") ? "status" : "outcome";
  const [isPlotted, isSorted] = [view.query.has("plot"), view.query.has("sort")];
  const needsMany = isPlotted || isSorted;
  const filter = { batch: step ?? status.batch, [which]: show, search, stdout: "true" };
  const query = needsMany ? filter : { ...filter, after, max: PAGE };
  const isCostly = needsMany && status.jobs > 1000 && status.done < status.jobs;
  // A search may go through millions of jobs, so it is not repeated unasked.
  const key = JSON.stringify([query, search || (isCostly ? Math.floor(Date.now() / RELOAD) : version)]);
  const list = await kept(view, "jobs", key, () => (needsMany ? loadMany(view, query) : loadPage(view, query)));
  const submit = (/** @type {Event} */ event) => {
    event.preventDefault();
    view.kept.delete("jobs");
    location.hash = view.vary({
      search: String(new FormData(/** @type {HTMLFormElement} */ (event.target)).get("search")).trim(),
      after: null,
    });
    view.reload();
  };
  /** @type {[string, string, number][]} */
  const kinds = [
    ["", "All", 1],
    ["WAITING", "Waiting", status.waiting],
    ["NEW", "Queued", status.new],
    ["SUBMITTED", "With takers", status.submitted],
    ["SUCCEEDED", "Succeeded", status.succeeded],
    ["FAILED", "Failed", status.failed],
    ["CANCELLED", "Cancelled", status.cancelled],
    ["SKIPPED", "Skipped", status.skipped],
  ];
  return () => {
    const input = h("input", {
      type: "search",
      name: "search",
      value: search ?? "",
      placeholder: "Search values, then Enter",
      "aria-label": "Search the jobs",
    });
    const filters = [
      h("form", { onsubmit: submit }, input),
      choices(
        view,
        "show",
        "Which jobs",
        kinds.filter(([value, , jobs]) => jobs > 0 || value === show).map(([value, label]) => [value, label]),
      ),
      step && h("a.button", { href: view.vary({ step: null, after: null }) }, "All steps"),
      isSorted && h("a.button", { href: view.vary({ sort: null, descending: null, after: null }) }, "Job order"),
      h(
        "a.button",
        { href: view.vary({ plot: isPlotted ? null : 1, after: null }), "data-key": "plot" },
        isPlotted ? "Hide plot" : "Plot",
      ),
    ];
    const { columns, leftOut } = columnsOf(view, list.rows);
    const { rows, next } = needsMany ? pageOf(view, list.rows, columns) : list;
    const body = [
      needsMany && (rows.length > 0 || list.next) && coverage(list),
      isPlotted && plot(view, list.rows, columns),
      rows.length > 0 &&
        table(
          rows,
          columns.map((column) => [sortingTitle(view, column), column.classes, column.cell]),
          (row) => row.job.index,
        ),
      leftOut > 0 &&
        h(
          "p.muted",
          {},
          h("code", {}, `space jobs ${status.batch} --csv --stdout`),
          ` has ${counted(leftOut, "more column")}.`,
        ),
      list.isSearching &&
        h("p.muted", { role: "status" }, list.next ? `Searching, at job ${list.next}…` : "Searching…"),
      list.failure && notice("failed", `The search stopped: ${list.failure}`),
      rows.length === 0 &&
        !next &&
        !list.isSearching &&
        !list.failure &&
        empty("No job matches", "A search looks in each job's id, name, step and values."),
      h(
        "div.actions",
        {},
        after && h("a.button", { href: view.vary({ after: null }) }, "First"),
        next && !list.isSearching && h("a.button", { href: view.vary({ after: next }), "data-key": "next" }, "Next"),
      ),
    ];
    return card("Jobs", body, h("div.filters", {}, filters));
  };
}
