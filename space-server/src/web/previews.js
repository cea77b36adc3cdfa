// Links to a job's files, and previews of those that are text or images.

import { download, inSpace, send } from "./api.js";
import { h } from "./dom.js";
import { size } from "./format.js";
import { theirs } from "./parts.js";

const IMAGE = /\.(png|jpe?g|gif|webp)$/i;
const DRAWING = /\.svg$/i;
const [MOST_PREVIEWS, MOST_LINKS] = [8, 3];
const [TEXT_BYTES, DRAWING_BYTES, IMAGE_BYTES] = [4 << 10, 2 << 20, 20 << 20];

/** @param {string} data */
export function fromBase64(data) {
  return Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
}

/** @param {View} view @param {Job} job @param {string} name */
function pathOf(view, job, name) {
  return inSpace(
    view.space,
    `jobs/${job.batch}.${job.index}/files/${name.split("/").map(encodeURIComponent).join("/")}`,
  );
}

/** @param {View} view @param {Job} job @param {string} name @param {Child} text */
export function fileLink(view, job, name, text = theirs(name)) {
  return h("a", { href: download(pathOf(view, job, name)), download: true }, text);
}

/** @param {View} view @param {Job} job @param {string} name */
function image(view, job, name) {
  // Looking at a page must not move a file from the site that keeps it.
  const isImage = IMAGE.test(name) && job.files[name].size <= IMAGE_BYTES && !job.files[name].kept_at;
  return isImage && h("img", { src: download(pathOf(view, job, name)), alt: name, loading: "lazy" });
}

/** The files that a worker leaves for its caller start with a dot. @param {Job} job */
export function shownFiles(job) {
  return Object.keys(job.files).filter((name) => !name.endsWith("/") && !name.startsWith("."));
}

/** A cell of the job table. @param {View} view @param {Job} job */
export function fileCell(view, job) {
  const names = shownFiles(job);
  const links = names
    .slice(0, MOST_LINKS)
    .map((name) => fileLink(view, job, name, image(view, job, name) || theirs(name, 30)));
  return h("div.thumbnails", {}, links, names.length > MOST_LINKS && h("small", {}, `+${names.length - MOST_LINKS}`));
}

/** @param {View} view @param {Job} job @param {string} name @param {number} most */
async function start(view, job, name, most) {
  const { data } = job.files[name];
  if (data !== undefined) return fromBase64(data).slice(0, most);
  const response = await send("GET", pathOf(view, job, name), { headers: { range: `bytes=0-${most - 1}` } });
  return new Uint8Array(await response.arrayBuffer());
}

/** A function that draws the file, or null. @param {View} view @param {Job} job @param {string} name */
async function preview(view, job, name) {
  const bytes = job.files[name].size;
  if (IMAGE.test(name)) return () => image(view, job, name);
  const isDrawing = DRAWING.test(name) && bytes <= DRAWING_BYTES;
  const first = await start(view, job, name, isDrawing ? DRAWING_BYTES : TEXT_BYTES);
  if (first.includes(0)) return null;
  const text = new TextDecoder().decode(first, { stream: true });
  // As an image, a drawing runs no script and loads nothing.
  if (isDrawing) return () => h("img", { src: `data:image/svg+xml,${encodeURIComponent(text)}`, alt: name });
  const remark = () => bytes > TEXT_BYTES && h("small.muted", {}, `The first ${size(TEXT_BYTES)} of ${size(bytes)}`);
  return () => [h("pre.source", { tabindex: 0 }, text), remark()];
}

/** Loads the previews of a job's first files, and gives the way to draw them. @param {View} view @param {Job} job */
export async function previews(view, job) {
  const names = shownFiles(job).filter((name) => job.files[name].size > 0 && !job.files[name].kept_at);
  const load = async (/** @type {string} */ name) => ({ name, draw: await preview(view, job, name).catch(() => null) });
  const all = (await Promise.all(names.slice(0, MOST_PREVIEWS).map(load))).filter(({ draw }) => draw);
  return () =>
    all.map(({ name, draw }) => h("figure.preview", {}, h("figcaption", {}, fileLink(view, job, name)), draw?.()));
}
