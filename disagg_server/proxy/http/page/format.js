// Numbers and names as people read them.

const NONE = "–";
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

const amount = (value) => (value == null ? NONE : compact.format(Number(value.toFixed(2))));
const whole = (value) => (value ?? 0).toLocaleString("en");
const percent = (share) => (share == null ? NONE : `${Math.round(100 * share)}%`);
const words = (name) => name.replaceAll("_", " ");
const address = (url) => url.replace(/^https?:\/\//, "");
const sum = (values) => values.reduce((total, value) => total + value, 0);
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const clock = (unixSeconds) => new Date(1000 * unixSeconds).toLocaleTimeString("en-GB");
const namedRevision = (revision) => revision !== "default" && revision;
const dotted = (...parts) => parts.filter(Boolean).join(" · ");

// The first few, and how many more there are.
function some(names, most = 3) {
  const rest = names.length > most ? ` and ${whole(names.length - most)} more` : "";
  return names.slice(0, most).join(", ") + rest;
}

function age(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([each]) => seconds >= 2 * each) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

function duration(seconds) {
  if (seconds == null) return NONE;
  const [value, unit] = seconds < 0.9995 ? [seconds * 1000, "ms"] : [seconds, "s"];
  return `${Number(value.toPrecision(value < 1 ? 1 : 3))} ${unit}`;
}
