// A card with a table. A long one can be searched, and starts with the rows that are in trouble.
// Rows keep their places as figures change: a heading's button sorts them once, when pressed.

const FIRST_ROWS = 8;
const MORE_ROWS = 50;

// A column is { name, cell(row) }, and may have a `className`, a `title`, and `by(row)` to sort by.
// Returns the function that draws rows. Each has a `key` and a `text` to search, and may have its
// state's `label`, `tone` and `urgency`.
function table(parent, id, title, columns) {
  const [summary, body, count] = [muted(), el("tbody"), muted()];
  const search = assign(el("input"), { type: "search", placeholder: "Search" });
  search.ariaLabel = `Search ${title.textContent}`;
  const more = el("button");
  const controls = el("div", "controls", search, count, more);
  const head = el("thead", "", el("tr", "", ...columns.map(heading)));
  const scroller = el("div", "scroller", el("table", "", head, body));
  const card = el("section", "card", el("div", "heading", title, summary), scroller, controls);
  parent.append(assign(card, { id, ariaLabel: title.textContent }));

  let rows = [];
  let limit = FIRST_ROWS;
  let places = new Map(); // by key
  let elements = new Map();
  search.oninput = () => {
    limit = FIRST_ROWS;
    draw();
  };
  more.onclick = () => {
    limit = limit < matches().length ? limit + MORE_ROWS : FIRST_ROWS;
    draw();
    more.scrollIntoView({ block: "nearest" });
  };
  return (latest, summaryText = "") => {
    const place = (row) => places.get(row.key) ?? places.size;
    setOrder(latest.toSorted((a, b) => place(a) - place(b)));
    setText(summary, summaryText);
    draw();
    return card;
  };

  function heading({ name, by, className, title: meaning = "" }) {
    const button = by && assign(el("button", "", name), { ariaLabel: `Sort by ${name}` });
    if (by) {
      button.onclick = () => {
        setOrder(rows.toSorted((a, b) => (by(b) ?? 0) - (by(a) ?? 0)));
        draw();
      };
    }
    return assign(el("th", className, button ?? name), { scope: "col", title: meaning });
  }

  function setOrder(ordered) {
    rows = ordered;
    places = new Map(rows.map((row, at) => [row.key, at]));
  }

  function matches() {
    const wanted = search.value.trim().toLowerCase();
    return rows.filter(
      ({ text, label = "" }) => text.toLowerCase().includes(wanted) || label.startsWith(wanted),
    );
  }

  function draw() {
    const isLong = rows.length > FIRST_ROWS;
    const found = matches().sort((a, b) => (isLong ? (b.urgency ?? 0) - (a.urgency ?? 0) : 0));
    const shown = found.slice(0, limit);
    elements = new Map(shown.map((row) => [row.key, fill(elements.get(row.key), row)]));
    const nothing = el("td", "muted", rows.length ? "None matches." : "None.");
    const empty = el("tr", "", assign(nothing, { colSpan: columns.length }));
    arrange(body, shown.length ? [...elements.values()] : [empty]);
    setText(count, `${whole(shown.length)} of ${whole(found.length)}`);
    setText(more, shown.length < found.length ? "Show more" : "Show fewer");
    more.hidden = found.length <= FIRST_ROWS && !hasFocus(more);
    controls.hidden = !(isLong || search.value || hasFocus(controls));
  }

  // Only the cells that have changed, so that a selection in the others stays.
  function fill(element, row) {
    element ??= el("tr", "", ...columns.map(({ className }) => el("td", className)));
    columns.forEach(({ cell }, i) => setChildren(element.cells[i], [cell(row)].flat()));
    return element;
  }
}

// A column of one number.
function figure(name, by, format = whole, className = "") {
  return { name, by, className: `number ${className}`, cell: (row) => format(by(row)) };
}

// While the proxy is unreachable, these read "unknown".
const HEALTH = { name: "Health", cell: ({ label, tone }) => badge(label, `health ${tone}`) };
const state = (label, tone = "", urgency = 0) => ({ label, tone, urgency });
const problemOf = ({ problem }) => (problem ? el("div", "error", ...unbroken(problem)) : null);
