// The two pools. A large one lists those in trouble and the busiest, and can be searched.

const FIRST_ROWS = 8;
const MORE_ROWS = 50;
// A state's label and tone, with the most pressing first.
const STATES = {
  ejected: ["unhealthy", "bad"],
  joining: ["joining", "warn"],
  draining: ["draining", "warn"],
  leaving: ["leaving", "warn"],
  drained: ["drained", ""],
  serving: ["healthy", "good"],
};
const urgency = (worker) => Object.keys(STATES).indexOf(worker.state);

const pools = [pool("context", "Context", "prefill"), pool("generation", "Generation", "decode")];

function drawPools(status) {
  for (const draw of pools) draw(status);
}

function pool(role, title, phase) {
  const [summary, rows, count] = [el("span", "muted"), el("tbody"), el("span", "muted")];
  const search = assign(el("input"), { type: "search", placeholder: "Address, model or state" });
  search.ariaLabel = `Find ${role} workers`;
  const more = el("button", "", "Show more");
  const controls = el("div", "controls", search, count, more);
  const head = el(
    "tr",
    "",
    ...["Worker", "Health", "In flight"].map((name) => el("th", "", name)),
    assign(el("th", "", "Cache hits ", el("span", "", "reported / predicted")), {
      title: "The share of prompt tokens found in the cache, since the proxy started",
    }),
  );
  const name = el("h2", "", el("i", phase), `${title} `, el("span", "muted", phase));
  const table = el("table", "", el("thead", "", head), rows);
  const card = el("section", "card", el("div", "heading", name, summary), table, controls);
  $("#pools").append(assign(card, { id: role, ariaLabel: `${title} workers` }));

  let status;
  let limit = FIRST_ROWS;
  search.oninput = () => {
    limit = FIRST_ROWS;
    draw(status);
  };
  more.onclick = () => {
    limit += MORE_ROWS;
    draw(status);
  };
  return draw;

  function draw(latest) {
    status = latest;
    const all = labelled(status).filter((worker) => worker.role === role);
    const large = all.length > FIRST_ROWS;
    const wanted = large ? search.value.trim().toLowerCase() : "";
    const found = all
      .filter(
        ({ url, state, group }) =>
          `${url} ${group}`.toLowerCase().includes(wanted) || STATES[state][0].startsWith(wanted),
      )
      .sort((a, b) => (large ? urgency(a) - urgency(b) || b.in_flight - a.in_flight : 0));
    const loads = all.map((worker) => worker.in_flight);
    const healthy = all.filter((worker) => worker.state === "serving").length;
    const router = status.routers[role];
    const fullBar = Math.max(4, ...loads);
    const shown = found.slice(0, limit);

    setText(
      summary,
      `${whole(healthy)} of ${whole(all.length)} healthy · ${whole(sum(loads))} in flight · ${router}`,
    );
    setChildren(
      rows,
      shown.length
        ? shown.map((worker) => workerRow(worker, phase, fullBar, router === "kv_cache_aware"))
        : [
            el(
              "tr",
              "",
              assign(el("td", "muted", wanted ? "None matches." : "No workers."), { colSpan: 4 }),
            ),
          ],
    );
    setText(count, `${shown.length} of ${whole(found.length)}, unhealthy and busiest first`);
    controls.hidden = !large;
    more.disabled = shown.length === found.length;
  }
}

// The workers, each with its model and revision as `group`, where there are several.
function labelled({ workers, models }) {
  const manyModels = Object.keys(models).length > 1;
  const manyRevisions = new Set(workers.map((worker) => worker.revision)).size > 1;
  return workers.map((worker) => ({
    ...worker,
    group: [manyModels && worker.model, manyRevisions && worker.revision]
      .filter(Boolean)
      .join(" · "),
  }));
}

function workerRow(worker, phase, fullBar, predicts) {
  const [label, tone] = STATES[worker.state];
  const share = (tokens) =>
    worker.prompt_tokens ? Math.min(1, tokens / worker.prompt_tokens) : null;
  const reported = share(worker.cached_tokens);
  const predicted = predicts || worker.predicted_tokens ? share(worker.predicted_tokens) : null;
  const load = el("span", "meter", bar(phase, 0, worker.in_flight / fullBar));
  const hits = el(
    "span",
    "meter",
    bar("main", 0, reported),
    predicted == null ? null : bar("mark", predicted, predicted),
  );
  const shares = el(
    "span",
    "shares",
    percent(reported),
    el("span", "muted", ` / ${percent(predicted)}`),
  );
  return el(
    "tr",
    "",
    el(
      "td",
      "",
      el("code", "", address(worker.url)),
      worker.group ? el("div", "muted", worker.group) : null,
      worker.problem && el("div", "error", worker.problem),
    ),
    el("td", "", el("span", `badge ${tone}`, label)),
    el("td", "", el("div", "gauge", el("span", "", whole(worker.in_flight)), load)),
    el("td", "", reported == null ? el("span", "muted", NONE) : el("div", "gauge", shares, hits)),
  );
}
