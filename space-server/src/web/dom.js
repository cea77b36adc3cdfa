// Builds elements and brings those on the page up to date. Text only ever becomes text nodes.

const HANDLERS = /** @type {const} */ (["onclick", "oninput", "onsubmit", "onkeydown"]);

/** @param {Element} element @param {Attributes} attributes @param {Child[]} children */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") {
      Object.assign(element, { [name]: value });
    } else if (value !== null && value !== undefined && value !== false) {
      element.setAttribute(name, value === true ? "" : String(value));
    }
  }
  element.append(...nodesOf(children));
}

/** @param {Child} child @returns {Node[]} */
function nodesOf(child) {
  if (Array.isArray(child)) return child.flatMap(nodesOf);
  if (child === null || child === undefined || child === false || child === "") return [];
  return [child instanceof Node ? child : document.createTextNode(String(child))];
}

/** `tag` may be followed by classes, as in "p.muted". @param {string} tag @param {Attributes} attributes @param {Child[]} children */
export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  fill(element, { class: classes.join(" ") || null, ...attributes }, children);
  return element;
}

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children */
export function svg(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  fill(element, attributes, children);
  return element;
}

/** @param {Node} old @param {Node} fresh */
function isAlike(old, fresh) {
  const key = (/** @type {Node} */ node) => (node instanceof Element ? node.getAttribute("data-key") : null);
  return old.nodeName === fresh.nodeName && key(old) === key(fresh);
}

/** @param {Node} old @param {Node} fresh */
function update(old, fresh) {
  if (old === fresh) return;
  if (!(old instanceof Element && fresh instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  const isNewValue = old.getAttribute("value") !== fresh.getAttribute("value");
  const followsEnd = old.hasAttribute("data-follow") && old.scrollHeight - old.scrollTop - old.clientHeight < 24;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of Array.from(fresh.attributes)) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (old instanceof HTMLElement && fresh instanceof HTMLElement) {
    for (const name of HANDLERS) Object.assign(old, { [name]: fresh[name] });
  }
  if (isNewValue && (old instanceof HTMLInputElement || old instanceof HTMLTextAreaElement)) {
    old.value = fresh.getAttribute("value") ?? "";
  }
  show(old, Array.from(fresh.childNodes));
  if (old instanceof HTMLSelectElement && old.value !== fresh.getAttribute("value")) {
    old.value = fresh.getAttribute("value") ?? "";
  }
  if (followsEnd) old.scrollTop = old.scrollHeight;
}

/** Keeps the elements that are there, and with them the focus, the selection and what was typed. @param {Element} parent @param {Child} children */
export function show(parent, children) {
  const unused = Array.from(parent.childNodes);
  const nodes = nodesOf(children).map((fresh) => {
    const place = unused.findIndex((old) => isAlike(old, fresh));
    if (place < 0) return fresh;
    const [old] = unused.splice(place, 1);
    update(old, fresh);
    return old;
  });
  for (const old of unused) old.remove();
  nodes.forEach((node, place) => {
    if (parent.childNodes[place] === node) return;
    parent.insertBefore(node, parent.childNodes[place] ?? null);
    if (node instanceof Element) {
      for (const log of Array.from(node.querySelectorAll("[data-follow]"))) log.scrollTop = log.scrollHeight;
    }
  });
}

/** @param {URLSearchParams} query @param {Changes} changes */
export function changed(query, changes) {
  const result = new URLSearchParams(query);
  for (const [name, value] of Object.entries(changes)) {
    if (value === null || value === undefined || value === "") result.delete(name);
    else result.set(name, String(value));
  }
  return result;
}
