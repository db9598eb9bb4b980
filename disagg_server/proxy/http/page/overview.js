// The tables of models, replicas and tenants. A row has its `figures`, and their `rates`.

const REPLICA_STATES = {
  ready: state("ready", "good"),
  draining: state("draining", "warn", 1),
  not_ready: state("not ready", "bad", 2),
  silent: state("silent", "bad", 2),
  unknown: state("unknown"),
};

const IN_FLIGHT = figure("In flight", ({ figures }) => figures?.in_flight);
const RATE = figure("Requests/s", ({ rates }) => ended(rates?.requests), amount);
const FAILED = figure("Failed", ({ figures }) => failures(figures?.requests), whole, "minor");

const drawModelRows = table($("#overview"), "models", el("h2", "", "Models"), [
  {
    name: "Model and revision",
    cell: (row) => [el("b", "", row.model || "unnamed"), muted(` ${row.about}`), problemOf(row)],
  },
  HEALTH,
  {
    name: "Workers",
    title: "Healthy context + generation workers",
    className: "number minor",
    cell: (row) => row.healthy.map(whole).join(" + "),
  },
  IN_FLIGHT,
  RATE,
  FAILED,
  figure("TTFT p95", ({ rates }) => quantile(0.95, rates?.first_token), duration, "minor"),
]);

const drawReplicaRows = table($("#overview"), "replicas", el("h2", "", "Replicas"), [
  {
    name: "Replica",
    cell: (row) => [el("code", "", row.name), row.is_leader ? muted(" leader") : null],
  },
  HEALTH,
  {
    name: "Running",
    className: "minor",
    cell: ({ version, age_seconds: seconds, process_ids: ids }) =>
      dotted(
        version && `v${version}`,
        seconds != null && age(seconds),
        ids?.length > 1 && `${ids.length} processes`,
      ),
  },
  IN_FLIGHT,
  RATE,
  FAILED,
]);

const perMinute = (rate) => 60 * (rate ?? 0);
const drawTenantRows = table($("#overview"), "tenants", el("h2", "", "Tenants"), [
  { name: "Tenant", cell: (row) => el("b", "", row.key) },
  figure("Priority", (row) => row.priority, whole, "minor"),
  figure("Weight", (row) => row.weight, amount, "minor"),
  quota("In flight", ({ figures }) => figures?.in_flight ?? 0, "max_concurrent_requests"),
  quota("Requests/min", ({ rates }) => perMinute(ended(rates?.requests)), "requests_per_minute"),
  quota(
    "Tokens/min",
    ({ rates }) => perMinute(rates?.tokens?.prompt) + perMinute(rates?.tokens?.output),
    "tokens_per_minute",
  ),
  figure("Cache hits", ({ figures }) => tokenShare(figures?.tokens ?? {}, "cached"), percent, "minor"),
  FAILED,
]);

// A column of a figure, and of the tenant's limit on it if it has one.
function quota(name, by, limit) {
  const cell = (row) => [amount(by(row)), row[limit] ? muted(` of ${amount(row[limit])}`) : null];
  return { ...figure(name, by), cell };
}

function drawOverview(cluster) {
  const { figures, rates, replicas, shared_state: shared } = cluster;
  drawModelRows(Object.keys(cluster.models).flatMap((name) => revisionRows(name, cluster)));

  const store = shared && `${shared.url} · ${shared.is_connected ? "connected" : "away"}`;
  const replicaRows = replicas.map((replica) => ({
    ...replica,
    ...REPLICA_STATES[replica.state],
    key: replica.name,
    text: replica.name,
  }));
  drawReplicaRows(replicaRows, store ?? "no shared state: those that answered this page").hidden =
    !shared && replicas.length < 2;

  const tenants = Object.entries(cluster.tenants).map(([name, settings]) => ({
    ...settings,
    key: name,
    text: name,
    figures: figures.tenants?.[name],
    rates: rates?.tenants?.[name],
  }));
  drawTenantRows(tenants).hidden = !tenants.length;
}

// A model with no workers has one row. Requests that reached no revision count in the first.
function revisionRows(model, { models, workers, figures, rates }) {
  const { revisions, is_ready: isReady, problem, adapters } = models[model];
  const names = Object.keys(revisions).sort();
  const serving = workers.filter((worker) => worker.model === model && worker.state === "serving");
  return (names.length ? names : [""]).map((revision, i) => {
    const own = i || !revision ? [revision] : [revision, ""];
    const read = (all) => added(own.map((name) => all?.models?.[model]?.[name]).filter(Boolean));
    const inRole = (role) => serving.filter((one) => one.revision === revision && one.role === role);
    let shown = state("not ready", "bad", 2);
    if (isReady) {
      shown = revisions[revision].is_serving ? state("serving", "good") : state("no traffic", "", 1);
    }
    return {
      ...shown,
      key: JSON.stringify([model, revision]),
      text: [model, revision, ...adapters].join(" "),
      model,
      about: dotted(
        names.length > 1 ? revision : namedRevision(revision),
        adapters.length && plural(adapters.length, "adapter"),
      ),
      problem: i ? null : problem,
      healthy: ROLES.map((role) => inRole(role).length),
      figures: read(figures),
      rates: read(rates),
    };
  });
}
