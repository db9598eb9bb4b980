// Polls the proxy, draws what it says, and asks for a key when it wants one.

const POLL_MS = 1000;

const readings = new Readings();
const elapsed = () => performance.now() / 1000;
let heardAt = null;
let pollNow = () => {}; // ends the wait for the next poll

function drawStatus(status, query) {
  const isFirst = !heardAt;
  heardAt = Date.now() / 1000;
  readings.add(elapsed(), status);
  const cluster = clusterOf(status, readings);
  drawHeader(cluster);
  drawTotals(cluster.figures);
  drawCharts(elapsed(), cluster.rates);
  drawOverview(cluster);
  drawPools(cluster);
  drawRequests(cluster, query);
  offerModels(cluster);
  $("main").hidden = false;
  $("#forget-key").hidden = !apiKey;
  if (isFirst && query.request) showRequests(); // a link to one request
}

function drawOutage(error) {
  const age = heardAt ? ` What is shown is from ${clock(heardAt)}.` : "";
  drawState("Unreachable", "bad", [`${whyNoStatus(error)}${age} Trying again.`]);
  drawCharts(elapsed(), null);
  for (const node of document.querySelectorAll("main .health")) {
    assign(node, { className: "badge health", textContent: "unknown" });
  }
}

// Polling waits for this, since the proxy counts each refusal.
async function askForKey(error) {
  drawState("Needs a key", "warn");
  const why = error.status === 403 ? " It needs monitor_key or one of proxy.api_keys." : "";
  setText($("#key-error"), apiKey ? `The proxy refused that key.${why}` : "");
  setText($("#about"), "");
  setKey(null);
  $("main").hidden = true;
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
    const query = listQuery();
    const woken = new Promise((resolve) => (pollNow = resolve));
    // Behind a load balancer, a second try may reach a replica that is up.
    const status = await getStatus(query)
      .catch((error) => (isKeyError(error) ? error : getStatus(query)))
      .catch((error) => error);
    const failed = status instanceof Error;
    if (failed) readings.clear();
    if (failed && isKeyError(status)) {
      await askForKey(status);
      continue;
    }
    if (failed) drawOutage(status);
    else drawStatus(status, query);
    $("main").classList.toggle("stale", failed);
    await Promise.race([woken, sleep(POLL_MS)]);
  }
}

const isKeyError = (error) => error.status === 401 || error.status === 403;

// After an upgrade, the data may have a shape that this script does not know.
poll().catch((error) => {
  drawState("Stopped", "bad", ["This page could not show the proxy's status. Reload it."]);
  throw error;
});
