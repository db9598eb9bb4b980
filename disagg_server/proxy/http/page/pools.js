// The two pools of workers.

const WORKER_STATES = {
  ejected: state("unhealthy", "bad", 4),
  gone: state("gone", "bad", 3),
  joining: state("joining", "warn", 2),
  draining: state("draining", "warn", 1),
  leaving: state("leaving", "warn", 1),
  drained: state("drained", "", 1),
  waiting: state("waiting"),
  serving: state("healthy", "good"),
  left: state("left", "", -1),
};
const REPLACED = state("replaced", "", -1);

const poolCards = [
  poolCard("context", "Context", "prefill"),
  poolCard("generation", "Generation", "decode"),
];

function drawPools(cluster) {
  for (const draw of poolCards) draw(cluster);
}

function poolCard(role, title, phase) {
  let [fullBar, predicts] = [1, false];
  const name = el("h2", "", el("i", phase), `${title} `, muted(phase));
  const draw = table($("#pools"), role, name, [
    { name: "Worker", cell: workerCell },
    HEALTH,
    {
      name: "In flight",
      className: "load",
      by: (worker) => worker.in_flight,
      cell: ({ in_flight: load }) => gauge(whole(load), bar(phase, 0, load / fullBar)),
    },
    {
      name: "Cache hits / predicted",
      title: "The share of prompt tokens that the worker reported cached / that routing predicted",
      className: "hits minor",
      by: ({ tokens }) => tokenShare(tokens, "cached"),
      cell: ({ tokens }) => hitsCell(tokens, predicts),
    },
  ]);

  return ({ workers, pools, models, routers }) => {
    const manyModels = Object.keys(models).length > 1;
    const own = pools.filter((pool) => pool.role === role);
    const missed = new Set(own.flatMap((pool) => pool.gone));
    const rows = workers
      .filter((worker) => worker.role === role)
      .map((worker) => {
        const group = dotted(manyModels && worker.model, namedRevision(worker.revision));
        const isReplaced = worker.state === "gone" && !missed.has(worker);
        const shown = isReplaced ? REPLACED : WORKER_STATES[worker.state];
        return { ...worker, ...shown, group, key: worker.url, text: `${worker.url} ${group}` };
      });
    const loads = rows.map((worker) => worker.in_flight);
    const healthy = sum(own.map((pool) => pool.healthy));
    const listed = rows.filter((worker) => !worker.left_at).length + missed.size;
    [fullBar, predicts] = [Math.max(4, ...loads), routers[role] === "kv_cache_aware"];
    const counts = `${whole(healthy)} of ${whole(listed)} healthy · ${whole(sum(loads))} in flight`;
    draw(rows, dotted(counts, routers[role]));
  };
}

function workerCell(worker) {
  const how = worker.is_planned ? "taken out" : "dropped by discovery";
  return [
    addressOf(worker.url),
    " ",
    worker.group ? el("span", "muted group", worker.group) : null,
    problemOf(worker),
    worker.left_at ? el("div", "muted", `${how} at ${clock(worker.left_at)}`) : null,
    worker.state === "waiting" ? el("div", "muted", "healthy, and waits for the others") : null,
  ];
}

const gauge = (text, ...bars) =>
  el("div", "gauge", el("span", "", ...[text].flat()), el("span", "meter", ...bars));
const tokenShare = (tokens, kind) =>
  tokens.prompt ? Math.min(1, (tokens[kind] ?? 0) / tokens.prompt) : null;

function hitsCell(tokens, predicts) {
  const reported = tokenShare(tokens, "cached");
  if (reported == null) return muted(NONE);
  if (!(predicts || tokens.predicted)) return gauge(percent(reported), bar("main", 0, reported));
  const predicted = tokenShare(tokens, "predicted");
  return gauge(
    [percent(reported), muted(` / ${percent(predicted)}`)],
    bar("main", 0, reported),
    bar("mark", predicted, predicted),
  );
}
