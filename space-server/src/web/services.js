// The pages that start work: the services on offer, the form of one, and the form for a command or an earlier batch.

import { download, inSpace, kept, Refusal } from "./api.js";
import { callForm, titleOf, typeOf } from "./call-form.js";
import { commandForm } from "./command-form.js";
import { h } from "./dom.js";
import { badge, card, empty, heading, link, notice, table, theirs } from "./parts.js";

/** @param {View} view @returns {Promise<Service[]>} */
async function onOffer(view) {
  return /** @type {{ services: Service[] }} */ (await view.get("services")).services;
}

/** The sites to which its calls must keep, since others mean something else by its name. @param {Service} service @param {Service[]} all */
function sitesOf(service, all) {
  const isAmbiguous = all.some((other) => other.name === service.name && !service.version && other.version);
  return isAmbiguous || service.conflicts.length > 0 ? service.sites : [];
}

/** @param {View} view @param {Service[]} all */
function list(view, all) {
  const href = (/** @type {Service} */ service) =>
    view.link(`services/${encodeURIComponent(titleOf(service))}?signature=${encodeURIComponent(service.signature)}`);
  const sites = (/** @type {Service} */ service) => [
    theirs(service.sites.join(", ")),
    service.conflicts.length > 0 &&
      h("small.reason", {}, "Another signature at ", theirs(service.conflicts.join(", "))),
  ];
  return [
    heading(
      "Services",
      "Programs that sites offer you",
      view.mayChange && h("a.button", { href: view.link("submit") }, "Run a command"),
    ),
    card(
      "On offer",
      all.length === 0
        ? empty("No service is on offer", "A site declares one in its site file.", "[services.NAME]")
        : table(all, [
            ["Service", "tight", (service) => link(href(service), theirs(titleOf(service), 40))],
            ["What it does", "", (service) => theirs(service.help ?? "–")],
            ["Sites", "", sites],
          ]),
    ),
  ];
}

/** @param {View} view @param {Service} service @param {Service[]} all @param {Descriptions} [earlier] */
function servicePage(view, service, all, earlier) {
  const [title, sites] = [titleOf(service), sitesOf(service, all)];
  const form = callForm(view, service, sites, earlier);
  const site = sites.length > 0 ? `&site=${encodeURIComponent(sites[0])}` : "";
  const document = download(inSpace(view.space, `services/${encodeURIComponent(title)}/openapi.json`)) + site;
  const facts = [
    service.resident && badge("queued", "Resident"),
    h("span", {}, "at ", theirs(service.sites.join(", "))),
  ];
  const draw = () => [
    heading(theirs(title), facts, h("a.button", { href: document, download: "openapi.json" }, "OpenAPI")),
    service.help && h("p.help", {}, theirs(service.help, 5000)),
    service.conflicts.length > 0 &&
      notice("waiting", [
        theirs(service.conflicts.join(", ")),
        " offers another signature, and gets none of these calls.",
      ]),
    card("Arguments", form),
    service.outputs.length > 0 &&
      card(
        "Outputs",
        table(service.outputs, [
          ["Name", "tight", (field) => field.name],
          ["Type", "", typeOf],
          ["Meaning", "", (field) => theirs(field.help ?? "–", 2000)],
        ]),
      ),
  ];
  return { title, draw };
}

/** @type {Page} */
export async function services(view) {
  if (!view.id) {
    const all = await onOffer(view);
    return { title: "Services", draw: () => list(view, all) };
  }
  const signature = view.query.get("signature");
  return kept(view, "page", signature ?? "", async () => {
    const all = await onOffer(view);
    const named = all.filter((service) => titleOf(service) === view.id);
    const service = named.find((service) => service.signature === signature) ?? named[0];
    if (!service) throw new Refusal(404, `no connected site offers you the service ${view.id}`);
    return servicePage(view, service, all);
  });
}

/** With an id, the form starts from that batch. @type {Page} */
export function submit(view) {
  return kept(view, "page", "", async () => {
    /** @type {Descriptions | undefined} */
    const earlier = view.id ? await view.get(`batches/${encodeURIComponent(view.id)}/descriptions`) : undefined;
    if (earlier?.jobs.length === 0) throw new Refusal(404, `batch ${view.id} has no jobs`);
    // An array's tasks have ids that only `sbatch` reserves.
    if (earlier?.jobs[0].application === "SlurmScript") throw new Refusal(400, "submit its script again with sbatch");
    const all = earlier?.calls ? await onOffer(view) : [];
    const service = all.find((service) => service.signature === earlier?.jobs[0].service);
    if (service) return servicePage(view, service, all, earlier);
    if (earlier?.calls) throw new Refusal(404, "no connected site offers its service with the same signature any more");
    const [title, form] = [earlier ? `Run batch ${view.id} again` : "Run a command", commandForm(view, earlier?.jobs)];
    return { title, draw: () => [heading(theirs(title), "It becomes a new batch"), card("Jobs", form)] };
  });
}
