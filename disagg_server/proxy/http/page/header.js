// The header, which stays in view and says what is wrong, and the totals below it.

const MODELS_NAMED = 5;
const FAILURES = {
  failed: "at workers",
  refused_by_worker: "refused by a worker",
  turned_away: "turned away",
  invalid: "invalid",
  internal_error: "in the proxy",
};

// Whatever gets the focus is scrolled clear of the header.
new ResizeObserver(([{ target }]) => {
  document.documentElement.style.scrollPaddingTop = `${target.offsetHeight + 8}px`;
}).observe($("header"));

function drawState(label, tone, problems = []) {
  setText($("#state"), label);
  $("#state").className = `badge ${tone}`;
  setChildren($("#banner"), unbroken(problems.join("\n")));
  $("#banner").className = `banner ${tone}`;
  $("#banner").hidden = !problems.length;
  document.title = tone === "good" ? "disagg-server" : `${label} · disagg-server`;
}

function drawHeader(cluster) {
  const { warnings, replicas, pools, not_ready: notReady, shared_state: shared } = cluster;
  const models = Object.entries(cluster.models);
  const count = (number, noun, label) => number && `${plural(number, noun)} ${label}`;
  const urls = (workers) => [...new Set(workers.map((worker) => address(worker.url)))];
  const inState = (state) => cluster.workers.filter((worker) => worker.state === state);
  const replicasIn = (state) => replicas.filter((replica) => replica.state === state).length;
  const gone = urls(pools.flatMap((pool) => pool.gone));
  // While no model is ready, `notReady` has the reasons.
  const down = notReady ? [] : models.filter(([, state]) => !state.is_ready);
  const halved = pools.filter(
    ({ model, healthy, expected }) =>
      !notReady && cluster.models[model]?.is_ready && expected && healthy <= expected / 2,
  );
  const notes = [
    count(down.length, "model", "not ready"),
    count(urls(inState("ejected")).length, "worker", "unhealthy"),
    count(gone.length, "worker", "gone"),
    count(urls(inState("joining")).length, "worker", "joining"),
    count(replicasIn("not_ready"), "replica", "not ready"),
    count(replicasIn("silent"), "replica", "silent"),
    shared && !shared.is_connected && "no shared state",
    warnings.length && plural(warnings.length, "warning"),
  ].filter(Boolean);
  const awaited = inState("joining").map(({ url, problem }) => `${address(url)} (${problem})`);
  const problems = [
    notReady && `The proxy is not ready: ${notReady}.`,
    notReady && awaited.length && `It waits for ${some(awaited)}.`,
    ...down.slice(0, MODELS_NAMED).map(([name, { problem }]) => `${name} is not ready: ${problem}.`),
    ...halved.slice(0, MODELS_NAMED).map(({ model, role, healthy, expected }) => {
      const whose = models.length > 1 ? ` of ${model}` : "";
      return `Healthy ${role} workers${whose}: ${whole(healthy)} of ${whole(expected)}.`;
    }),
    gone.length && `Gone, and not replaced: ${some(gone)}.`,
    shared?.problem && `The shared state at ${shared.url} is away: ${shared.problem}.`,
    shared?.problem && replicas.length > 1 && "Other replicas' figures are old or missing.",
    ...warnings,
  ].filter(Boolean);
  if (notReady) drawState("Not ready", "bad", problems);
  else {
    const label = down.length || halved.length ? "Degraded" : "Ready";
    drawState([label, ...notes].join(", "), notes.length ? "warn" : "good", problems);
  }

  const size = replicas.length > 1 && plural(replicas.length, "replica");
  const processes = cluster.processes > 1 && `${cluster.processes} processes`;
  const served = models.length > 1 ? plural(models.length, "model") : cluster.model;
  setText($("#about"), dotted(served, cluster.dialect, size || processes, `v${cluster.version}`));
}

function drawTotals(figures) {
  const kinds = failuresOf(figures.requests).map(([name, n]) => `${whole(n)} ${FAILURES[name]}`);
  const { in_flight: inFlight, queued, requests, retries, resumed_streams: resumed } = figures;
  const totals = [inFlight, queued, requests?.ok, failures(requests), retries, resumed];
  document.querySelectorAll("#totals dt + dd").forEach((node, i) => setText(node, whole(totals[i])));
  setText($("#failures"), kinds.sort().join(", "));
}
