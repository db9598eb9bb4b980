// One request as a waterfall: a line for each leg, with its phases on the request's time line.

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

const hasFailed = (leg) => !["ok", "cancelled", "running"].includes(leg.outcome);
const phaseTime = ({ name, start, end }) => `${PHASES[name]} ${duration(end - start)}`;

function track(legs, seconds, phases = legs.flatMap((leg) => leg.phases)) {
  const bars = phases.map((phase) =>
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
    `${duration(request.seconds)} ${request.outcome === "running" ? "so far" : "in all"}`,
    request.first_token != null && `first token after ${duration(request.first_token)}`,
    plural(request.output_tokens, "output token"),
    isFailure(request.outcome) &&
      `status ${request.status} ${request.code ?? ""} (${words(request.outcome)})`,
    request.outcome === "client_left" && "the client left",
  ];
  const notes = request.notes.map(({ kind, reason }) =>
    badge(`${NOTES[kind]}: ${words(reason)}`, "warn"),
  );
  const about = dotted(
    `${request.route}${request.stream ? ", streamed" : ""}`,
    request.model,
    namedRevision(request.revision),
    request.tenant && `tenant ${request.tenant}`,
    request.replica && `replica ${request.replica}`,
  );
  const noLeg = request.outcome === "running" ? "It waits in the proxy." : "It reached no worker.";
  return el(
    "div",
    "waterfall",
    el("p", "", dotted(...facts)),
    notes.length ? el("p", "badges", ...notes) : null,
    ...request.legs.map((leg) => legRow(leg, request)),
    request.legs.length ? null : el("p", "muted", noLeg),
    request.more_legs ? el("p", "muted", `And ${plural(request.more_legs, "more leg")}.`) : null,
    el("p", "muted", `${about} · `, el("code", "", request.id)),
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
      addressOf(leg.worker),
      purpose ? badge(purpose) : null,
      leg.outcome === "ok" ? null : badge(words(leg.outcome), hasFailed(leg) ? "bad" : ""),
      el("span", "times muted", leg.phases.map(phaseTime).join(" · ")),
    ),
    track([leg], request.seconds),
    el("p", "why muted", `${leg.why}.${cached}`),
  );
}
