// Numbers and names as people read them.

const NONE = "–";
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

const amount = (value) => (value == null ? NONE : compact.format(value));
const whole = (value) => value.toLocaleString("en");
const percent = (share) => (share == null ? NONE : `${Math.round(100 * share)}%`);
const words = (name) => name.replaceAll("_", " ");
const address = (url) => url.replace(/^https?:\/\//, "");
const sum = (values) => values.reduce((total, value) => total + value, 0);
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const clock = (date) => date.toLocaleTimeString("en-GB");

function duration(seconds) {
  if (seconds == null) return NONE;
  const [value, unit] = seconds < 0.9995 ? [seconds * 1000, "ms"] : [seconds, "s"];
  return `${Number(value.toPrecision(value < 1 ? 1 : 3))} ${unit}`;
}
