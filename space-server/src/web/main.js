// Signs in, shows the page that the URL names, and keeps it up to date.

import { announce } from "./actions.js";
import { get, inSpace, isSignedIn, Refusal, signIn, signOut } from "./api.js";
import { batch } from "./batch.js";
import { changed, h, show } from "./dom.js";
import { clock } from "./format.js";
import { jobPage } from "./job.js";
import { overview } from "./overview.js";
import { empty, notice, theirs } from "./parts.js";
import { services, submit } from "./services.js";
import { sites } from "./sites.js";
import { spaces } from "./spaces.js";

/** The pause between updates, which grows if the server or the browser is slow. */
const PAUSE = 2000;
const THEME = "jobspace-theme";
/** @type {Map<string, Page>} */
const PAGES = new Map([
  ["", overview],
  ["batches", batch],
  ["jobs", jobPage],
  ["services", services],
  ["submit", submit],
  ["sites", sites],
  ["spaces", spaces],
]);

/** @typedef {{ path: string, section: string, view: View, draw: () => Child, loaded: number }} Visit */

/** @type {Visit | null} */
let visit = null;
/** @type {{ space: string, user: string, role: string } | null} */
let account = null;
let [timer, updates, addressTimer] = [0, 0, 0];

/** @param {string} id */
function part(id) {
  return document.getElementById(id) ?? document.body;
}

function route() {
  const [path, ...rest] = location.hash.replace(/^#\/?/, "").split("?");
  const decoded = (/** @type {string} */ text) =>
    new URLSearchParams(`t=${text.replaceAll("+", "%2B")}`).get("t") ?? "";
  const [space, section = "", id = ""] = path.split("/").map(decoded);
  return { path, space, section, id, query: new URLSearchParams(rest.join("?")) };
}

/** @param {ReturnType<typeof route>} place @returns {Visit} */
function begin({ path, space, section, id, query }) {
  const home = `#/${encodeURIComponent(space)}`;
  /** @type {View} */
  const view = {
    space,
    id,
    query,
    user: "",
    mayChange: false,
    owns: (user) => account?.role === "admin" || account?.user === user,
    kept: new Map(),
    isCurrent: () => visit?.view === view,
    link: (to) => `${home}/${to}`,
    jobLink: (job) => `${home}/jobs/${encodeURIComponent(job)}`,
    vary: (changes) => `#/${path}?${changed(view.query, changes)}`.replace(/\?$/, ""),
    get: (to, parameters) => get(inSpace(space, to), parameters),
    reload: refresh,
    choose(changes) {
      if (!view.isCurrent()) return;
      view.query = changed(view.query, changes);
      show(part("view"), visit?.draw());
      // Browsers allow only a few changes of the address each second.
      clearTimeout(addressTimer);
      // The reader may have gone on just before, and `navigate` be yet to hear of it.
      const address = location.hash;
      addressTimer = setTimeout(() => location.hash === address && history.replaceState(null, "", view.vary({})), 300);
    },
  };
  return { path, section, view, draw: () => null, loaded: 0 };
}

function switchTheme() {
  const isDark =
    (document.documentElement.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "")) ===
    "dark";
  document.documentElement.dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem(THEME, document.documentElement.dataset.theme);
}

async function leave() {
  await signOut().catch((error) => announce(`You are still signed in: ${error.message}`));
  refresh();
}

/** @param {boolean} isLive */
function drawHeader(isLive) {
  const section = visit?.section === "submit" ? "services" : (visit?.section ?? "");
  const current = ["services", "sites", "spaces"].includes(section) ? section : "";
  const tab = (/** @type {string[]} */ [section, label]) =>
    h("a", { href: visit?.view.link(section), "aria-current": section === current && "page" }, label);
  show(
    part("tabs"),
    account &&
      [
        ["", "Overview"],
        ["services", "Services"],
        ["sites", "Sites"],
        ["spaces", "Spaces"],
      ].map(tab),
  );
  show(part("account"), [
    account && h("span.connection", {}, h(`span.dot.${isLive ? "succeeded" : "failed"}`), isLive ? "Live" : "Offline"),
    account && h("span.who", {}, theirs(account.user, 24), " in ", theirs(account.space, 24)),
    h(
      "button.quiet",
      {
        type: "button",
        "data-key": "theme",
        onclick: switchTheme,
        "aria-label": "Switch between light and dark",
        title: "Light or dark",
      },
      h("span.theme"),
    ),
    account && h("button.quiet", { type: "button", onclick: leave }, "Sign out"),
  ]);
}

/** @param {string} title @param {Child} advice @param {string} [command] */
function showOnly(title, advice, command) {
  document.title = `${title} · Jobspace`;
  if (visit) Object.assign(visit, { draw: () => null, loaded: 0 });
  show(
    part("view"),
    h(
      "section.card",
      { "data-key": "message" },
      h("h1.unseen", { tabindex: -1 }, title),
      empty(title, advice, command),
    ),
  );
}

/** @param {string} reason */
function showSignedOut(reason) {
  account = null;
  drawHeader(true);
  show(part("banner"), null);
  showOnly("Sign in", `${reason}Run this in a terminal, and open the link that it prints.`, "space dashboard");
}

/** @param {Visit} current @param {unknown} error */
function showFailure(current, error) {
  const message = error instanceof Error ? error.message : String(error);
  const isOffline = !(error instanceof Refusal) || error.mayPass;
  drawHeader(!isOffline);
  const stale = isOffline && current.loaded > 0;
  show(
    part("banner"),
    stale &&
      notice("failed", [
        "No connection: ",
        theirs(message),
        `. This is how things stood at ${clock(current.loaded, true)}. Trying again…`,
      ]),
  );
  if (stale) return;
  const ways = [
    h("a", { href: "#/" }, "Go to the overview"),
    current.view.query.size > 0 && [", or ", h("a", { href: `#/${current.path}` }, "clear the filters")],
    ".",
  ];
  if (isOffline) showOnly("No connection", [theirs(message), ". This page keeps trying."]);
  else showOnly(error.status === 404 ? "Not found" : "This cannot be shown", [theirs(message, 600), ". ", ways]);
}

/** @param {Visit} current */
async function load({ view, section }) {
  if (!view.space) {
    /** @type {{ spaces: SpaceInfo[] }} */
    const list = await get("spaces");
    const first = list.spaces.find((space) => space.name === "main") ?? list.spaces[0];
    if (!first) throw new Refusal(403, "your role shows no space; ask an admin for the role user or viewer");
    location.replace(`#/${encodeURIComponent(first.name)}`);
    return null;
  }
  if (account?.space !== view.space) {
    /** @type {{ user: string, role: string }} */
    const { user, role } = await view.get("account");
    account = { user, role, space: view.space };
  }
  Object.assign(view, { user: account?.user, mayChange: account?.role !== "viewer" });
  const page = PAGES.get(section);
  if (!page) throw new Refusal(404, "the dashboard has no such page");
  return page(view);
}

async function refresh() {
  const [current, update, began] = [visit, ++updates, performance.now()];
  clearTimeout(timer);
  if (!current) return;
  if (!isSignedIn()) return showSignedOut("");
  try {
    const page = await load(current);
    if (update !== updates || !page) return;
    const isFirst = current.loaded === 0;
    Object.assign(current, { draw: page.draw, loaded: Date.now() });
    document.title = `${page.title} · Jobspace`;
    drawHeader(true);
    show(part("banner"), null);
    if (isFirst) part("view").replaceChildren();
    show(part("view"), page.draw());
    if (isFirst) {
      scrollTo(0, 0);
      if (updates > 1) document.querySelector("h1")?.focus({ preventScroll: true });
    }
  } catch (error) {
    if (update !== updates) return;
    if (error instanceof Refusal && error.status === 401) return showSignedOut("Your session has ended. ");
    if (!(error instanceof Refusal)) console.error(error);
    showFailure(current, error);
  }
  const pause = Math.min(15000, Math.max(PAUSE, 10 * (performance.now() - began)));
  timer = setTimeout(() => document.hidden || refresh(), pause);
}

async function navigate() {
  const place = route();
  const code = place.query.get("sign-in");
  clearTimeout(addressTimer);
  place.query.delete("sign-in");
  document.querySelector("dialog")?.close();
  if (visit?.path === place.path) visit.view.query = place.query;
  else visit = begin(place);
  if (code) {
    history.replaceState(null, "", visit.view.vary({}));
    const wasSignedIn = isSignedIn();
    const failure = await signIn(code).then(
      () => null,
      (/** @type {Refusal} */ error) => error,
    );
    if (failure && !isSignedIn())
      return showSignedOut(
        failure.status === 401 ? "This link was used before, or has expired. " : `That failed: ${failure.message}. `,
      );
    // Any page can send a browser to a link of its own making, and the reader's uploads would then go to its maker.
    if (!failure && wasSignedIn)
      announce("That link has signed you in anew. Check the name before you upload anything.");
    if (failure) announce("That link does not work any more. You are still signed in as before.");
    account = null;
  }
  refresh();
}

const theme = localStorage.getItem(THEME);
if (theme) document.documentElement.dataset.theme = theme;
part("skip").onclick = () => document.querySelector("h1")?.focus();
addEventListener("hashchange", navigate);
addEventListener("storage", (event) => {
  account = null;
  // Another tab has signed in, perhaps as another user than a form here says.
  if (event.key !== THEME) visit?.view.kept.clear();
  refresh();
});
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search instanceof HTMLElement && !document.activeElement?.matches("input, textarea")) {
    event.preventDefault();
    search.focus();
  }
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
navigate();
