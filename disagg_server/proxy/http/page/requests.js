// The lists of requests, and the look-up by id. The choice is kept in the URL, to be shared.

// What each list holds, and what to say when it is empty.
const LISTS = {
  recent: ["The latest to end.", "No request has ended yet."],
  running: ["Still running, oldest first.", "No request is running."],
  slowest: ["The longest of the last 5 minutes.", "No request has ended in the last 5 minutes."],
  slowest_first_token: [
    "The streams that waited longest in the last 5 minutes.",
    "No stream has ended in the last 5 minutes.",
  ],
  failed: [
    "The latest of each status in the last 5 minutes.",
    "No request has failed in the last 5 minutes.",
  ],
};
const NOT_FOUND =
  "No request with this id is kept. Each process keeps its last 16,384, and for 5 minutes the " +
  "slowest and the failed.";

let isPaused = false; // by its button. An open row holds the list still too
let rows = new Map(); // those shown, by key: { request, element }
let offered = null; // the latest poll's { requests, note, empty }

const openRows = () => [...rows.values()].filter(({ element }) => element.open);
const isHeld = () => isPaused || openRows().length > 0;
const keyOf = (request) => `${request.key} ${request.id}`;

function listQuery() {
  const request = $("#find").value.trim();
  return request ? { request } : { show: $("#lists :checked").value };
}

function chooseList() {
  history.replaceState(null, "", `#${new URLSearchParams(listQuery())}`);
  $("#lists").classList.toggle("unused", "request" in listQuery());
  [isPaused, rows, offered] = [false, new Map(), null];
  $("#list").replaceChildren();
  drawList();
  pollNow();
}

function readUrl() {
  const chosen = new URLSearchParams(location.hash.slice(1));
  $("#find").value = chosen.get("request") ?? "";
  $("#lists").classList.toggle("unused", chosen.has("request"));
  for (const radio of $("#lists").querySelectorAll("input")) {
    if (radio.value === chosen.get("show")) radio.checked = true;
  }
}

const showRequests = () => $("#requests").scrollIntoView();

readUrl();
onhashchange = () => {
  readUrl();
  chooseList();
};
for (const link of document.querySelectorAll("#totals a")) link.onclick = showRequests;
$("#find").oninput = chooseList;
$("#lists").onclick = ({ target }) => {
  if (!target.matches("input")) return;
  $("#find").value = "";
  chooseList();
};
$("#pause").onclick = () => {
  isPaused = !isHeld();
  for (const { element } of openRows()) element.open = false;
  drawList();
};

function drawRequests(cluster, query) {
  if (JSON.stringify(query) !== JSON.stringify(listQuery())) return; // it was changed meanwhile
  let [note, empty] = LISTS[query.show] ?? ["The requests with this id.", NOT_FOUND];
  let requests = query.request ? lookedUp(cluster) : cluster[query.show];
  if (query.show === "failed") requests = requests.toSorted((a, b) => b.arrived_at - a.arrived_at);
  // The next poll may reach a replica that does not know the request.
  if (query.request && !requests.length && cluster.unasked) requests = offered?.requests ?? [];
  offered = { requests, note: `${note} ${cluster.unasked}`, empty };
  drawList();
  if (!isPaused) followRunning();
}

// A row that is held, or has the focus, stays when its request ends and leaves the list.
async function followRunning() {
  const listed = new Set(offered.requests.map(keyOf));
  const lost = [...rows].find(
    ([key, { request, element }]) =>
      request.outcome === "running" && !listed.has(key) && (element.open || hasFocus(element)),
  );
  if (!lost) return;
  const [key, row] = lost;
  const found = await getStatus({ request: row.request.id }).then(lookedUp, () => []);
  row.request = found.find((request) => keyOf(request) === key) ?? row.request;
  drawList();
}

function drawList() {
  const list = $("#list");
  setText($("#pause"), isHeld() ? "Go live" : "Pause");
  $("#pause").classList.toggle("primary", isHeld());
  const why = isPaused ? "Paused." : "Paused while a row is open.";
  setText($("#list-note"), isHeld() ? why : (offered?.note ?? ""));
  // A click is lost if what it pressed moves or is redrawn before the release.
  if (!offered || isPaused || list.matches(":active")) return;

  const latest = new Map(offered.requests.map((request) => [keyOf(request), request]));
  if (!isHeld()) {
    const next = [...latest].map(([key, request]) => [key, rows.get(key) ?? newRow(request)]);
    // The row that has the keyboard's focus stays.
    const at = [...rows.values()].findIndex(({ element }) => element.querySelector(":focus-visible"));
    const focused = [...rows][at];
    if (focused && !latest.has(focused[0])) next.splice(at, 0, focused);
    rows = new Map(next);
  }
  for (const [key, row] of rows) {
    if (row.request.outcome === "running") row.request = latest.get(key) ?? row.request;
  }
  const longest = Math.max(...[...rows.values()].map(({ request }) => request.seconds));
  for (const row of rows.values()) fillRow(row, longest);
  const elements = [...rows.values()].map(({ element }) => element);
  arrange(list, elements.length ? elements : [el("p", "muted", offered.empty)]);
}

function newRow(request) {
  const row = { request, element: el("details", "", el("summary"), el("div")) };
  row.element.ontoggle = () => {
    if (row.element.open) setChildren(row.element.lastChild, [waterfall(row.request)]);
    drawList();
  };
  return row;
}

function fillRow({ request, element }, longest) {
  const { legs, seconds } = request;
  const whose = dotted(request.model, request.tenant);
  setChildren(element.firstChild, [
    muted(clock(request.arrived_at)),
    el("span", "", outcomeBadge(request)),
    assign(el("code", "minor", request.id), { title: request.id }),
    assign(el("span", "muted minor", whose), { title: whose }),
    legs.length ? track(legs, longest) : track([], longest, [{ name: "queue", start: 0, end: seconds }]),
    el("span", "number muted minor", duration(request.first_token)),
    el("span", "number", duration(seconds)),
  ]);
  if (element.open) setChildren(element.lastChild, [waterfall(request)]);
}

// How it ended, or else the most notable thing on its way.
function outcomeBadge({ outcome, status, notes }) {
  if (isFailure(outcome)) return badge(`error ${status}`, "bad");
  if (outcome !== "ok") return badge(words(outcome), outcome === "running" ? "main" : "");
  const mishap = ["resume", "retry"].find((kind) => notes.some((note) => note.kind === kind));
  if (mishap) return badge(NOTES[mishap], "warn");
  return notes.length ? badge(NOTES[notes[0].kind]) : badge("ok", "good");
}
