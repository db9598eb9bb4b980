// Polls the proxy, says how it is, and asks for a key when it wants one.

const POLL_MS = 1000;
const MODELS_NAMED = 5;

const timeline = new Timeline();
const elapsed = () => performance.now() / 1000;
let heardAt = null;

function drawState(label, tone, problem = "") {
  setText($("#state"), label);
  $("#state").className = `badge ${tone}`;
  setText($("#banner"), problem);
  $("#banner").className = `banner ${tone}`;
  $("#banner").hidden = !problem;
  document.title = tone === "good" ? "disagg-server" : `${label} · disagg-server`;
}

function drawStatus(status) {
  const { totals, warnings, not_ready: notReady } = status;
  const count = (state, label) => {
    const { size } = new Set(status.workers.filter((w) => w.state === state).map((w) => w.url));
    return size && `${plural(size, "worker")} ${label}`;
  };
  const models = Object.entries(status.models);
  // While no model is ready, `notReady` has the reasons.
  const down = notReady ? [] : models.filter(([, state]) => !state.is_ready);
  const notes = [
    down.length && `${plural(down.length, "model")} not ready`,
    count("ejected", "unhealthy"),
    count("joining", "joining"),
    warnings.length && plural(warnings.length, "warning"),
  ].filter(Boolean);
  const banner = [
    notReady && `The proxy is not ready: ${notReady}.`,
    ...down.slice(0, MODELS_NAMED).map(([name, { problem }]) => `${name} is not ready: ${problem}.`),
    ...warnings,
  ]
    .filter(Boolean)
    .join("\n");
  if (notReady) drawState("Not ready", "bad", banner);
  else drawState(["Ready", ...notes].join(", "), notes.length ? "warn" : "good", banner);

  const processes = status.processes > 1 && `${status.processes} processes`;
  const served = models.length > 1 ? plural(models.length, "model") : status.model;
  const about = [served, status.dialect, processes, `v${status.version}`];
  setText($("#about"), about.filter(Boolean).join(" · "));
  const figures = {
    "In flight": status.in_flight,
    Queued: status.queued,
    Completed: totals.requests.ok ?? 0,
    Failed: failures(totals.requests),
    Retries: totals.retries,
    "Resumed streams": totals.resumed_streams,
  };
  setChildren(
    $("#totals"),
    Object.entries(figures).map(([name, value]) =>
      el("div", "", el("dt", "", name), el("dd", "", whole(value))),
    ),
  );
  model = status.model;
  timeline.add(elapsed(), status);
  drawPools(status);
  drawRecent(status.recent);
  $("main").hidden = false;
  $("#forget-key").hidden = !apiKey;
}

function drawOutage(error) {
  const what =
    error instanceof ApiError
      ? `The proxy's status failed with ${error.message}`
      : "The proxy cannot be reached.";
  const age = heardAt ? ` What is shown is from ${clock(heardAt)}.` : "";
  drawState("Unreachable", "bad", `${what}${age} Trying again.`);
}

// Polling waits for this, since the proxy counts each refusal.
async function askForKey() {
  drawState("Needs a key", "warn");
  setText($("#key-error"), apiKey ? "The proxy refused that key." : "");
  setText($("#about"), "");
  setKey(null);
  $("main").hidden = $("#forget-key").hidden = true;
  $("#key-form").hidden = false;
  $("#key").focus();
  await new Promise((resolve) => {
    $("#key-form").onsubmit = (event) => {
      event.preventDefault();
      resolve();
    };
  });
  setKey($("#key").value.trim());
  $("#key").value = "";
  $("#key-form").hidden = true;
}

$("#forget-key").onclick = () => {
  setKey(null);
  location.reload();
};

async function poll() {
  for (;;) {
    const status = await getStatus().catch((error) => error);
    const failed = status instanceof Error;
    if (failed) {
      timeline.interrupt(elapsed());
      if (status.status === 401 || status.status === 403) {
        await askForKey();
        continue;
      }
      drawOutage(status);
    } else {
      heardAt = new Date();
      drawStatus(status);
    }
    $("main").classList.toggle("stale", failed);
    drawCharts(timeline);
    await sleep(POLL_MS);
  }
}

// After an upgrade, the data may have a shape that this script does not know.
poll().catch((error) => {
  drawState("Stopped", "bad", "This page could not show the proxy's status. Reload it.");
  throw error;
});
