// The live charts. Each series is a label, a colour's class, and how to read it from the rates.

const MIN_SPAN_SECONDS = 30;
const KEPT_SECONDS = 300;

const latency = (name) => [
  ["mean", "main", (rates) => mean(rates.seconds[name])],
  ["p95", "tail", (rates) => quantile(0.95, rates.seconds[name])],
];

const charts = [
  chart("Requests", amount, [
    ["per s", "main", (rates) => rates.requests?.ok ?? 0],
    ["failed", "bad", (rates) => failures(rates.requests)],
  ]),
  chart("Prompt tokens", amount, [["per s", "prefill", (rates) => rates.prompt_tokens ?? 0]]),
  chart("Output tokens", amount, [["per s", "decode", (rates) => rates.output_tokens]]),
  chart("First token", duration, latency("first_token")),
  chart("Between tokens", duration, latency("inter_token")),
  chart("Whole request", duration, latency("request")),
];

// Adds a point to each. Rates of null leave a gap.
function drawCharts(now, rates) {
  for (const draw of charts) draw(now, rates);
}

function chart(title, format, series) {
  const [values, top, since] = [el("div", "values"), el("span", "top"), el("span")];
  const plot = svg("svg", {
    viewBox: "0 0 100 100",
    preserveAspectRatio: "none",
    "aria-hidden": true,
  });
  const axis = el("div", "axis", since, el("span", "", "now"));
  $("#charts").append(el("figure", "card", el("figcaption", "", title), values, top, plot, axis));

  const points = [];
  return (now, rates) => {
    points.push({ at: now, figures: series.map(([, , read]) => rates && read(rates)) });
    while (points[0].at < now - KEPT_SECONDS) points.shift();
    const span = Math.max(MIN_SPAN_SECONDS, now - points[0].at);
    const lines = series.map((_, i) => points.map(({ figures }) => figures[i]));
    const most = Math.max(...lines.flat().map((value) => value ?? 0));
    const ceiling = roundUp(most || 1);
    // A second line that is all zero would only hide the axis.
    const shapes = lines.flatMap((line, i) =>
      runs(i && !line.some(Boolean) ? [] : line).flatMap((run) => {
        const xs = run.map((at) => (100 - (100 * (now - points[at].at)) / span).toFixed(2));
        const path = run.map(
          (at, k) => `${xs[k]},${(100 - (100 * line[at]) / ceiling).toFixed(2)}`,
        );
        const colour = series[i][1];
        const area = `M${xs[0]},100L${path.join("L")}V100Z`;
        return [
          ...(i ? [] : [svg("path", { class: `area ${colour}`, d: area })]),
          svg("path", { class: `line ${colour}`, d: `M${path.join("L")}h0` }),
        ];
      }),
    );
    plot.replaceChildren(...shapes);
    setText(top, most ? format(ceiling) : "");
    setText(since, `${span < 120 ? `${Math.round(span)} s` : `${Math.round(span / 60)} min`} ago`);
    setChildren(
      values,
      series.map(([label, colour], i) =>
        el("span", "", el("i", colour), el("b", "", format(lines[i].at(-1))), ` ${label}`),
      ),
    );
  };
}

// The indexes of each stretch without a gap.
function runs(line) {
  const found = [[]];
  line.forEach((value, at) => (value == null ? found.push([]) : found.at(-1).push(at)));
  return found.filter((run) => run.length);
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.5, 2, 3, 4, 6, 8, 10, 15].find((step) => step * unit >= value * 1.05);
}
