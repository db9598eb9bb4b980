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
  const old = [...node.children];
  const same =
    old.length === children.length && old.every((one, i) => one.isEqualNode(children[i]));
  if (!same) node.replaceChildren(...children);
}

function bar(className, from, to) {
  const node = el("i", className);
  node.style.left = `${100 * from}%`;
  node.style.width = `${100 * (to - from)}%`;
  return node;
}
