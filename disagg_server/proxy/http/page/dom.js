// Building elements. A string only ever becomes a text node, so no data can become markup.

const $ = (selector) => document.querySelector(selector);

function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child != null));
  return node;
}

function svg(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

const assign = Object.assign;

// Rewriting the same text would drop a selection, and make a screen reader repeat it.
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function setChildren(node, children) {
  const [old, fresh] = [[...node.childNodes], el("div", "", ...children).childNodes];
  const same = old.length === fresh.length && old.every((one, i) => one.isEqualNode(fresh[i]));
  if (!same) node.replaceChildren(...fresh);
}

// Makes these the node's children. Moving the one that has the focus would drop it, so the
// others move around it.
function arrange(node, children) {
  const wanted = new Set(children);
  for (const child of [...node.children]) if (!wanted.has(child)) child.remove();
  let next = null;
  for (const child of children.toReversed()) {
    const isPlaced = child.parentNode === node && child.nextSibling === next;
    if (!isPlaced && !hasFocus(child)) node.insertBefore(child, next);
    next = child;
  }
}

const hasFocus = (node) => node.contains(document.activeElement);
const badge = (label, tone = "") => el("span", `badge ${tone}`, label);
const muted = (...children) => el("span", "muted", ...children);

// Text in which no line breaks inside a port, or an IPv4 address with one.
function unbroken(text) {
  const parts = text.split(/((?:\d{1,3}(?:\.\d{1,3}){3}|[\w\]]{1,8}):\d{1,5})/);
  return parts.map((part, i) => (i % 2 ? el("span", "nowrap", part) : part));
}

// A long host name breaks after a dot.
function addressOf(url) {
  const atDots = (part) => part.split?.(/(?<=\.)/).flatMap((label) => [label, el("wbr")]) ?? part;
  return el("code", "", ...unbroken(address(url)).flatMap(atDots));
}

function bar(className, from, to) {
  const node = el("i", className);
  node.style.left = `${100 * from}%`;
  node.style.width = `${100 * (to - from)}%`;
  return node;
}
