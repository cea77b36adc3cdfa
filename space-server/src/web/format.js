// Numbers and times as people read them.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} number */
export function whole(number) {
  return WHOLE.format(number);
}

/** @param {number} number */
export function short(number) {
  return SHORT.format(number);
}

/** @param {number} number @param {string} noun */
export function counted(number, noun) {
  return `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
}

/** @param {number[]} numbers */
export function sum(numbers) {
  return numbers.reduce((all, number) => all + number, 0);
}

/** @param {{ failures: number, attempts: number }} counts */
export function failureRate({ failures, attempts }) {
  return failures ? `${short((100 * failures) / attempts)}%` : "–";
}

/** @param {number | null | undefined} seconds */
export function duration(seconds) {
  if (seconds === null || seconds === undefined) return "–";
  if (seconds <= 0) return "0 s";
  if (seconds < 0.9995) return `${short(seconds < 0.01 ? seconds * 1000 : Math.round(seconds * 1000))} ms`;
  if (seconds < 59.5) return `${seconds < 10 ? short(seconds) : whole(seconds)} s`;
  const [large, small, unit, parts] =
    seconds < 3599.5 ? ["min", "s", 1, 60] : seconds < 86370 ? ["h", "min", 60, 60] : ["d", "h", 3600, 24];
  const units = Math.round(seconds / unit);
  return `${Math.floor(units / parts)} ${large}${units % parts ? ` ${units % parts} ${small}` : ""}`;
}

/** @param {number | null | undefined} bytes */
export function size(bytes) {
  if (bytes === null || bytes === undefined) return "–";
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${Number((bytes / 1024 ** power).toPrecision(power ? 3 : 4))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** In the reader's time zone, with the day unless it is today. @param {string | number} time */
export function clock(time, withSeconds = false) {
  const date = new Date(time);
  const hour = date.toLocaleTimeString("en-GB", { timeStyle: withSeconds ? "medium" : "short" });
  return date.toDateString() === new Date().toDateString() ? hour : `${day(time)} ${hour}`;
}

/** @param {string | number} time */
export function day(time) {
  return new Date(time).toLocaleDateString("en-GB", { day: "numeric", month: "short" });
}

/** @param {string} from @param {string | undefined} to */
export function secondsBetween(from, to) {
  return ((to ? Date.parse(to) : Date.now()) - Date.parse(from)) / 1000;
}

/** @param {string} text @param {number} most */
export function cut(text, most) {
  return text.length > most ? `${Array.from(text.slice(0, most)).slice(0, -1).join("")}…` : text;
}
