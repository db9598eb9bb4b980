// Rates and percentiles, from the differences between readings of cumulative totals.

const WINDOW_SECONDS = 10;
const KEPT_SECONDS = 300;

const failures = (requests) =>
  sum(["failed", "turned_away", "internal_error"].map((outcome) => requests[outcome] ?? 0));

class Timeline {
  points = []; // { at, change }, where a change of null is a gap
  #readings = [];

  add(at, { totals, seconds }) {
    const counters = {
      ok: totals.requests.ok ?? 0,
      failed: failures(totals.requests),
      prompt: totals.prompt_tokens,
      output: totals.output_tokens,
    };
    const reading = { at, counters, seconds };
    const last = this.#readings.at(-1);
    if (last && hasReset(last, reading)) this.#readings = [];
    while (this.#readings[1]?.at <= at - WINDOW_SECONDS) this.#readings.shift();
    this.#push(at, this.#readings.length ? between(this.#readings[0], reading) : null);
    this.#readings.push(reading);
  }

  // The proxy may come back as another process, so no difference spans an outage.
  interrupt(at) {
    this.#readings = [];
    this.#push(at, null);
  }

  #push(at, change) {
    this.points.push({ at, change });
    while (this.points[0].at < at - KEPT_SECONDS) this.points.shift();
  }
}

function hasReset(old, now) {
  const fell = (before, after) => Object.keys(before).some((key) => after[key] < before[key]);
  return (
    fell(old.counters, now.counters) ||
    Object.keys(old.seconds).some((name) =>
      fell(old.seconds[name].counts, now.seconds[name].counts),
    )
  );
}

function between(old, now) {
  const change = {};
  for (const [name, value] of Object.entries(now.counters)) {
    change[name] = (value - old.counters[name]) / (now.at - old.at);
  }
  for (const [name, histogram] of Object.entries(now.seconds)) {
    const counts = histogram.counts.map((count, i) => count - old.seconds[name].counts[i]);
    if (sum(counts)) {
      const mean = (histogram.sum - old.seconds[name].sum) / sum(counts);
      change[name] = { mean, p95: quantile(0.95, histogram.bounds, counts) };
    }
  }
  return change;
}

// As Prometheus does: linear within a bucket, and the last bound for what lies beyond it.
function quantile(share, bounds, counts) {
  let rank = share * sum(counts);
  for (const [i, upper] of bounds.entries()) {
    const lower = bounds[i - 1] ?? 0;
    if (rank <= counts[i]) return lower + ((upper - lower) * rank) / counts[i];
    rank -= counts[i];
  }
  return bounds.at(-1);
}
