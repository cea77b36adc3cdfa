// The takers, relays and pilots.

import { drainAction } from "./actions.js";
import { h } from "./dom.js";
import { counted, duration, failureRate, short, size, sum, whole } from "./format.js";
import { incidentList, readings, sensorCharts } from "./health.js";
import { badge, bar, card, empty, heading, link, table, theirs, tiles } from "./parts.js";

const SHOWN = 200;

/** @typedef {{ taker: Taker, depth: number, children: number, role: string }} Row */

/** Each taker behind its parent. Takers name their parents themselves, so rings can occur. @param {Taker[]} takers */
function tree(takers) {
  const named = new Map(takers.map((taker) => [taker.name, taker]));
  const sorted = takers.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  const children = Map.groupBy(sorted, (taker) => (named.has(taker.parent ?? "") ? taker.parent : null));
  /** @type {Row[]} */
  const rows = [];
  for (const root of [null, ...children.keys()]) {
    const pending = (children.get(root) ?? []).map((taker) => ({ taker, depth: 0 })).reverse();
    children.delete(root);
    for (let next = pending.pop(); next; next = pending.pop()) {
      const { taker, depth } = next;
      const own = children.get(taker.name) ?? [];
      children.delete(taker.name);
      let role = named.get(taker.parent ?? "")?.mode === "pilot" ? "pilot" : "taker";
      if (taker.mode) role = `batch system, ${taker.mode} mode`;
      else if (own.length > 0 || !taker.resources.cpus) role = "relay";
      rows.push({ taker, depth, children: own.length, role });
      for (const child of own.toReversed()) pending.push({ taker: child, depth: depth + 1 });
    }
  }
  return rows;
}

/** @param {Taker} taker */
function health(taker) {
  if (taker.state === "suspected") return badge("failed", `Silent ${duration(Math.round(taker.silent_seconds))}`);
  if (taker.state === "set-aside") return badge("failed", "Set aside");
  if (taker.state !== "working") return badge("waiting", "Draining");
  return taker.jobs > 0 ? badge("succeeded", "Working") : badge("queued", "Ready");
}

/** @param {View} view @param {Row} row */
function nameOf(view, { taker, depth, role }) {
  const { cpus, memory, gpus } = taker.resources;
  const facts = [
    role,
    taker.host,
    !taker.mode && cpus && counted(cpus, "core"),
    !taker.mode && cpus && memory && size(memory),
    gpus && counted(gpus, "GPU"),
    taker.gpu_sizes?.some(Boolean) && `with ${[...new Set(taker.gpu_sizes)].map(size).join(" and ")}`,
    taker.link.download_rate && `${size(taker.link.download_rate)}/s down`,
    taker.link.upload_rate && `${size(taker.link.upload_rate)}/s up`,
    taker.kept_bytes && `keeps ${size(taker.kept_bytes)}`,
    ...(taker.runtimes ?? []),
    ...taker.tags,
  ];
  return h(
    `div.branch.depth-${Math.min(depth, 4)}`,
    {},
    h("strong", {}, theirs(taker.name, 60)),
    h("small.reason", {}, theirs(facts.filter(Boolean).join(" · "), 200)),
    Object.keys(taker.sensors).length > 0 &&
      h("small.reason", {}, link(view.vary({ sensors: taker.name }), readings(taker.sensors))),
    taker.reason && h("small.reason.failure", {}, theirs(taker.reason, 300)),
    taker.pending && h("small.reason", {}, theirs(taker.pending, 600)),
  );
}

/** @param {Row} row */
function loadOf({ taker, children }) {
  const queued = taker.jobs - taker.running;
  const words = `${whole(taker.running)} running${queued > 0 ? `, ${whole(queued)} next` : ""}`;
  if (taker.mode || !taker.resources.cpus)
    return h("small.reason", {}, taker.jobs > 0 ? words : `${counted(children, "taker")} behind it`);
  const [cores, ...others] = taker.bookings ?? [];
  const booked = others
    .filter(({ name, used }) => used > 0 || !["memory", "disk"].includes(name))
    .map(({ name, amount, used }) =>
      ["memory", "disk"].includes(name)
        ? `${name} ${size(used)} of ${size(amount)}`
        : `${name} ${Number(used.toFixed(3))} of ${amount}`,
    );
  return [
    bar([["running", cores?.used ?? taker.running]], taker.resources.cpus, words),
    h("small.reason", {}, theirs([words, ...booked].join(" · "), 300)),
  ];
}

/** @param {SiteUsage[]} usage */
function usageTable(usage) {
  const sites = Array.from(
    Map.groupBy(usage, (row) => row.site),
    ([site, rows]) => {
      const total = (/** @type {"attempts" | "failures" | "core_hours" | "cost"} */ key) =>
        sum(rows.map((row) => row[key]));
      return {
        site,
        attempts: total("attempts"),
        failures: total("failures"),
        core_hours: total("core_hours"),
        cost: total("cost"),
      };
    },
  );
  return table(sites.sort((a, b) => b.core_hours - a.core_hours).slice(0, SHOWN), [
    ["Site", "", (row) => theirs(row.site, 60)],
    ["Attempts", "number", (row) => whole(row.attempts)],
    ["Failed", "number", failureRate],
    ["Core-hours", "number", (row) => short(row.core_hours)],
    ["Cost", "number wide", (row) => (row.cost ? short(row.cost) : "–")],
  ]);
}

/** @type {Page} */
export async function sites(view) {
  const watched = view.query.get("sensors");
  /** @type {[{ takers: Taker[] }, { usage: SiteUsage[] }, { incidents: Incident[] }, SensorHistory | null]} */
  const [{ takers }, { usage }, { incidents }, history] = await Promise.all([
    view.get("takers"),
    view.get("usage"),
    view.get("incidents"),
    watched ? view.get(`takers/${encodeURIComponent(watched)}/sensors`).catch(() => null) : null,
  ]);
  const [all, workers] = [tree(takers), takers.filter((taker) => !taker.mode)];
  const isUnwell = (/** @type {Taker} */ taker) => taker.state === "suspected" || taker.state === "set-aside";
  const filter = (/** @type {Event} */ event) =>
    view.choose({ search: /** @type {HTMLInputElement} */ (event.target).value });
  const draw = () => {
    const search = view.query.get("search") ?? "";
    const rows = all.filter(({ taker }) =>
      [taker.name, taker.host, taker.parent, taker.state, ...taker.tags]
        .join(" ")
        .toLowerCase()
        .includes(search.toLowerCase()),
    );
    // Where not all fit, those in trouble must not be the ones left out.
    const shown = new Set([
      ...rows.filter(({ taker }) => isUnwell(taker)),
      ...rows.filter(({ depth }) => depth === 0),
      ...rows,
    ]);
    const chosen = new Set(Array.from(shown).slice(0, SHOWN));
    const list = [
      table(
        rows.filter((row) => chosen.has(row)),
        [
          ["Taker", "", (row) => [nameOf(view, row), h("div.narrow", {}, health(row.taker))]],
          ["Health", "tight wide", (row) => health(row.taker)],
          ["Load", "meter", loadOf],
          ["Done", "number wide", (row) => whole(row.taker.done)],
          [
            "",
            "number",
            ({ taker }) => taker.state !== "draining" && view.owns(taker.user) && drainAction(view, taker.name),
          ],
        ],
        (row) => row.taker.name,
      ),
      rows.length > SHOWN && h("p.muted", {}, `These are ${SHOWN} of ${whole(rows.length)}; search for the others.`),
      rows.length === 0 && empty("No taker matches", "A search looks in names, hosts, states and tags."),
    ];
    return [
      heading("Sites", null),
      takers.length > 0 &&
        tiles([
          ["Takers", whole(takers.length)],
          ["Cores", whole(sum(workers.map((taker) => taker.resources.cpus ?? 0)))],
          ["Running", whole(sum(takers.map((taker) => taker.running))), "running"],
          ["In trouble", whole(takers.filter(isUnwell).length), "failed"],
        ]),
      history &&
        card(
          "Sensors",
          [h("strong", {}, theirs(watched ?? "")), sensorCharts(history)],
          link(view.vary({ sensors: null }), "Close"),
        ),
      takers.length === 0
        ? card(
            "Takers",
            empty(
              "No taker is connected",
              "Jobs wait until one runs, on this machine or on any that reaches the server.",
              "job-taker",
            ),
          )
        : card(
            "Takers",
            list,
            h("input", {
              type: "search",
              value: search,
              placeholder: "Search takers",
              "aria-label": "Search the takers",
              oninput: filter,
            }),
          ),
      incidents.length > 0 && card("Incidents", incidentList(incidents)),
      usage.length > 0 && card("Usage so far", usageTable(usage)),
    ];
  };
  return { title: "Sites", draw };
}
