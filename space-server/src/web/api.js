// Requests to the server. All paths are relative, so that a proxy can add a prefix.

import { changed } from "./dom.js";

const PROOF = `jobspace-proof ${location.pathname}`;
const LINK = `jobspace-link ${location.pathname}`;
const TIMEOUT = 15000;

export class Refusal extends Error {
  /** @param {number} status Zero if no reply came. @param {string} detail */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }

  get mayPass() {
    return [0, 408, 429].includes(this.status) || this.status >= 500;
  }
}

/** @param {string} path @param {Changes} query */
function address(path, query) {
  const text = changed(new URLSearchParams(), query).toString();
  return `v1/${path}${text && `?${text}`}`;
}

/** @param {string} space @param {string} path */
export function inSpace(space, path) {
  return `spaces/${encodeURIComponent(space)}/${path}`;
}

/** A link cannot set a header. Its form of the proof serves only for downloads, and only with the cookie. @param {string} path */
export function download(path) {
  return address(path, { proof: localStorage.getItem(LINK) });
}

/** @param {string} method @param {string} path @param {{ query?: Changes, body?: string | File, headers?: Record<string, string> }} options */
export async function send(method, path, { query = {}, body, headers } = {}) {
  const all = { accept: "application/json", "jobspace-proof": localStorage.getItem(PROOF) ?? "", ...headers };
  const response = await fetch(address(path, query), {
    method,
    body,
    headers: all,
    signal: body instanceof File ? null : AbortSignal.timeout(TIMEOUT),
  }).catch(() => {
    throw new Refusal(0, "the server does not answer");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Refusal(response.status, problem.detail ?? `the server answered ${response.status}`);
}

/** @param {string} path @param {Changes} [query] */
export async function get(path, query) {
  return (await send("GET", path, { query })).json();
}

export function isSignedIn() {
  return localStorage.getItem(PROOF) !== null;
}

/** @param {string} code */
export async function signIn(code) {
  const response = await send("POST", "session", {
    body: JSON.stringify({ code }),
    headers: { "content-type": "application/json" },
  });
  const { proof, link } = await response.json();
  // Otherwise the cookies of earlier sessions pile up.
  if (isSignedIn()) await send("DELETE", "session").catch(() => null);
  localStorage.setItem(LINK, link);
  localStorage.setItem(PROOF, proof);
}

export async function signOut() {
  await send("DELETE", "session");
  localStorage.removeItem(PROOF);
}

/**
 * What `load` gave before, for as long as the key stays the same.
 * @template T @param {View} view @param {string} name @param {string} key @param {() => T | Promise<T>} load @returns {Promise<T>}
 */
export async function kept(view, name, key, load) {
  const known = view.kept.get(name);
  if (known?.key === key) return /** @type {T} */ (known.value);
  const value = await load();
  view.kept.set(name, { key, value });
  return value;
}
