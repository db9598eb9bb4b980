// Rates and percentiles, from the differences between readings of each replica's counters.
// Behind a load balancer any replica may answer a poll, and may not have heard from all the others.

const WINDOW_SECONDS = 10;
const FORGET_SECONDS = 30;

class Readings {
  replicas = new Map(); // by name: its readings, oldest first

  add(at, { replicas, shared_state: shared }) {
    for (const replica of replicas) {
      let kept = this.replicas.get(replica.name) ?? [];
      // A new process counts from zero.
      if (String(kept[0]?.process_ids) !== String(replica.process_ids)) kept = [];
      while (kept[1]?.at <= at - WINDOW_SECONDS) kept.shift();
      this.replicas.set(replica.name, [...kept, { ...replica, at }]);
    }
    for (const [name, kept] of this.replicas) {
      const silence = at - kept.at(-1).at;
      const hasLeft = shared?.is_connected && !shared.replicas.some((one) => one.name === name);
      if (silence > (hasLeft ? 0 : FORGET_SECONDS)) this.replicas.delete(name);
    }
  }

  // The proxy may come back as another, so nothing is kept across an outage.
  clear() {
    this.replicas.clear();
  }

  // Each replica's latest reading, with `rates`: its figures' growth a second, or null as yet.
  latest() {
    return [...this.replicas.values()].map((kept) => {
      const [old, now] = [kept[0], kept.at(-1)];
      const perSecond = (after, before) => (after - before) / (now.at - old.at);
      return { ...now, rates: old === now ? null : combine(now.figures, old.figures, perSecond) };
    });
  }
}

// Applies `how` to each pair of numbers in two nested objects. What one lacks is 0.
function combine(left, right, how) {
  if (typeof (left ?? right) === "number") return how(left ?? 0, right ?? 0);
  const both = Object.create(null);
  for (const key of Object.keys({ ...left, ...right })) {
    both[key] = combine(left?.[key], right?.[key], how);
  }
  return both;
}

const added = (figures) => figures.reduce((all, one) => combine(all, one, (a, b) => a + b), null);

// Every outcome that is shown in red.
const isFailure = (outcome) => !["ok", "client_left", "running"].includes(outcome);
const failuresOf = (requests) => Object.entries(requests ?? {}).filter(([key]) => isFailure(key));
const failures = (requests) => sum(failuresOf(requests).map(([, count]) => count));
const ended = (requests) => sum(Object.values(requests ?? {}));

// A histogram has its `sum`, and its `counts` by the middle of each bucket.
function mean(histogram) {
  const count = sum(Object.values(histogram?.counts ?? {}));
  return count ? histogram.sum / count : null;
}

function quantile(share, histogram) {
  const buckets = Object.entries(histogram?.counts ?? {}).filter(([, count]) => count > 0);
  let rank = share * sum(buckets.map(([, count]) => count));
  for (const [middle, count] of buckets.sort(([a], [b]) => a - b)) {
    if ((rank -= count) <= 0) return Number(middle);
  }
  return null;
}
