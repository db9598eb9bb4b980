// Requests as waterfalls: a line for each in the list, and a line for each leg once it is opened.

const PHASES = {
  queue: "queue",
  prefill: "prefill",
  handoff: "hand-off",
  worker_queue: "worker queue",
  decode: "decode",
  generation: "hand-off, queue and decode",
};
const NOTES = {
  retry: "retried",
  retry_denied: "not retried",
  resume: "resumed",
  skipped_prefill: "no prefill",
  unsplit: "not split",
};
const CLIENT_LEFT = 499;

let paused = false;
let recent = [];
let drawn = null;

function setPaused(value) {
  paused = value;
  setText($("#pause"), paused ? "Go live" : "Pause");
  $("#pause").classList.toggle("primary", paused);
  drawRecent(recent);
}

$("#pause").onclick = () => setPaused(!paused);
// Rows must not move from under a reader's keyboard or press.
$("#recent").addEventListener("focusin", () => setPaused(true));

function drawRecent(requests) {
  recent = requests;
  const list = $("#recent");
  const identity = requests.map(({ id, seconds }) => `${id} ${seconds}`).join();
  if (paused || identity === drawn || list.matches(":active")) return;
  drawn = identity;
  const longest = Math.max(...requests.map((request) => request.seconds));
  list.replaceChildren(...requests.map((request) => requestRow(request, longest)));
  if (!requests.length) list.append(el("p", "muted", "No request has ended yet."));
}

function requestRow(request, longest) {
  const summary = el(
    "summary",
    "",
    el("span", "muted", clock(new Date(request.arrived_at * 1000))),
    el("span", "badges", ...badges(request)),
    track(request.legs, longest),
    el("span", "number", duration(request.seconds)),
  );
  const row = el("details", "", summary);
  summary.onclick = () => {
    if (row.children.length === 1) row.append(waterfall(request));
    if (!row.open) setPaused(true);
  };
  return row;
}

// How it ended, or else the most notable thing on its way.
function badges({ status, notes }) {
  if (status === CLIENT_LEFT) return [el("span", "badge", "client left")];
  if (status !== 200) return [el("span", "badge bad", `error ${status}`)];
  const had = (kind) => notes.some((note) => note.kind === kind);
  const mishap = ["resume", "retry"].find(had);
  if (mishap) return [el("span", "badge warn", NOTES[mishap])];
  return [
    notes.length ? el("span", "badge", NOTES[notes[0].kind]) : el("span", "badge good", "ok"),
  ];
}

const hasFailed = (leg) => leg.outcome !== "ok" && leg.outcome !== "cancelled";
const phaseTime = ({ name, start, end }) => `${PHASES[name]} ${duration(end - start)}`;

function track(legs, seconds) {
  const bars = legs
    .flatMap((leg) => leg.phases)
    .map((phase) =>
      assign(bar(phase.name, phase.start / seconds, phase.end / seconds), {
        title: phaseTime(phase),
      }),
    );
  const marks = legs.filter(hasFailed).map((leg) => {
    const at = leg.phases.at(-1).end / seconds;
    return assign(bar("mark bad", at, at), { title: words(leg.outcome) });
  });
  return el("span", "track", ...bars, ...marks);
}

function waterfall(request) {
  const facts = [
    `${duration(request.seconds)} in all`,
    request.first_token != null && `first token after ${duration(request.first_token)}`,
    plural(request.output_tokens, "output token"),
    request.status !== 200 && `status ${request.status} ${request.code ?? ""}`,
  ];
  const notes = request.notes.map(({ kind, reason }) =>
    el("span", "badge warn", `${NOTES[kind]}: ${words(reason)}`),
  );
  return el(
    "div",
    "waterfall",
    el("p", "", facts.filter(Boolean).join(" · ")),
    notes.length ? el("p", "badges", ...notes) : null,
    ...request.legs.map((leg) => legRow(leg, request)),
    request.legs.length ? null : el("p", "muted", "It reached no worker."),
    request.more_legs ? el("p", "muted", `And ${plural(request.more_legs, "more leg")}.`) : null,
    el(
      "p",
      "muted",
      `${request.route}${request.stream ? ", streamed" : ""} · `,
      el("code", "", request.id),
    ),
  );
}

function legRow(leg, request) {
  const attempts = new Set(request.legs.filter((one) => !one.errand).map((one) => one.attempt));
  const number = [...attempts].indexOf(leg.attempt) + 1;
  const purpose = leg.errand ? "counts tokens" : number > 1 && `attempt ${number}`;
  const cached =
    leg.prompt_tokens && leg.cached_tokens != null
      ? ` Hit ${whole(leg.cached_tokens)} of ${plural(leg.prompt_tokens, "token")}.`
      : "";
  return el(
    "div",
    "leg",
    el(
      "div",
      "heading",
      el("b", "", leg.role),
      el("code", "", address(leg.worker)),
      purpose ? el("span", "badge", purpose) : null,
      leg.outcome === "ok"
        ? null
        : el("span", hasFailed(leg) ? "badge bad" : "badge", words(leg.outcome)),
      el("span", "times muted", leg.phases.map(phaseTime).join(" · ")),
    ),
    track([leg], request.seconds),
    el("p", "why muted", `${leg.why}.${cached}`),
  );
}
