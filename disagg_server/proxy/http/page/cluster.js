// One picture of the cluster, from the latest status and from what each replica last said.

const ROLES = ["context", "generation"];

function clusterOf(status, readings) {
  const heard = readings.latest();
  const figures = added(heard.map((replica) => replica.figures)) ?? {};
  const replicas = replicasOf(status, heard);
  const workers = workersOf(status, heard, figures);
  const someAreReady = status.shared_state && replicas.some((one) => one.state === "ready");
  return {
    ...status,
    not_ready: someAreReady ? null : status.not_ready,
    figures,
    rates: added(heard.map((replica) => replica.rates).filter(Boolean)),
    replicas,
    workers,
    pools: poolsOf(workers),
    unasked: unasked(status, replicas),
  };
}

// Those that the store lists, or else those that have answered this page.
function replicasOf({ shared_state: shared }, heard) {
  const listed = new Map(shared?.replicas.map((replica) => [replica.name, replica]));
  const byName = new Map(heard.map((replica) => [replica.name, replica]));
  const newest = Math.max(...heard.map((replica) => replica.at));
  return [...new Set([...listed.keys(), ...byName.keys()])].sort().map((name) => {
    const replica = { name, ...listed.get(name), ...byName.get(name) };
    const hasAnswered = replica.at === newest;
    let state = "unknown";
    if (listed.has(name) && (hasAnswered || shared.is_connected)) {
      state = replica.draining ? "draining" : replica.is_ready ? "ready" : "not_ready";
      if (!hasAnswered) state = "silent";
    }
    return { ...replica, hasAnswered, state };
  });
}

// Why the lists of requests may lack some, or "".
function unasked({ shared_state: shared }, replicas) {
  const missed = replicas.filter((replica) => !replica.hasAnswered).map(({ name }) => name);
  if (!missed.length) return "";
  if (shared) return `No answer came from ${some(missed)}.`;
  return "Only the replica that answered was asked, since proxy.shared_state is not set.";
}

// With all replicas' loads and findings, and followed by those that have left.
function workersOf({ workers, departed }, heard, figures) {
  const left = new Map(departed.map((worker) => [`${worker.role} ${worker.url}`, worker]));
  const rows = workers.map((worker) => {
    const key = `${worker.role} ${worker.url}`;
    const departure = left.get(key);
    left.delete(key);
    const ejectors = heard.filter((replica) => replica.ejected[worker.url]);
    if (departure && !departure.is_planned) return { ...departure, state: "gone" };
    if (worker.waits_for_others) return { ...worker, state: "waiting", problem: null };
    if (!ejectors.length || !["serving", "ejected"].includes(worker.state)) return worker;
    const share = ejectors.length < heard.length && `for ${ejectors.length} of ${heard.length} replicas`;
    const problem = [ejectors[0].ejected[worker.url], share].filter(Boolean).join(", ");
    return { ...worker, state: "ejected", problem };
  });
  for (const one of left.values()) rows.push({ ...one, state: one.is_planned ? "left" : "gone" });
  return rows.map((worker) => ({
    ...worker,
    in_flight: figures.worker_loads?.[worker.role]?.[worker.url] ?? 0,
    tokens: figures.worker_tokens?.[worker.role]?.[worker.url] ?? {},
  }));
}

// For each model and role: the workers that serve, that should, and that are gone unreplaced.
function poolsOf(workers) {
  const models = new Set(workers.map((worker) => worker.model).filter((name) => name != null));
  const [onlyModel] = models.size === 1 ? models : [null]; // a joining worker has named none yet
  const pools = new Map();
  for (const worker of workers) {
    const [model, role] = [worker.model ?? onlyModel, worker.role];
    const key = JSON.stringify([model, role]);
    if (!pools.has(key)) pools.set(key, { model, role, healthy: 0, listed: 0, had: 0, gone: [] });
    const pool = pools.get(key);
    pool.healthy += worker.state === "serving";
    pool.listed += ["serving", "ejected", "joining"].includes(worker.state);
    if (worker.state === "gone") {
      pool.had = Math.max(pool.had, worker.pool_size);
      pool.gone.push(worker);
    }
  }
  return [...pools.values()].map(({ had, gone, ...pool }) => {
    const missing = Math.min(gone.length, Math.max(0, had - pool.listed));
    return { ...pool, expected: pool.listed + missing, gone: gone.slice(gone.length - missing) };
  });
}
