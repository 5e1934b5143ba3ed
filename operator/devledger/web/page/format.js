/** Numbers, times and names as people read them. Times are in the browser's zone. */

export const SECOND = 1000;
export const MINUTE = 60 * SECOND;
export const HOUR = 60 * MINUTE;
export const DAY = 24 * HOUR;

/** @type {(options: Intl.DateTimeFormatOptions) => (time: number) => string} */
const times = (options) => new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options }).format;

export const day = times({ month: "short", day: "numeric" });
export const clock = times({ hour: "2-digit", minute: "2-digit" });
export const clockWithSeconds = times({ timeStyle: "medium" });
const thisYear = times({ month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit" });
const anyYear = times({ dateStyle: "medium", timeStyle: "medium" });

export const number = new Intl.NumberFormat().format;
export const hours = new Intl.NumberFormat(undefined, { minimumFractionDigits: 2, maximumFractionDigits: 2 }).format;
export const percent = new Intl.NumberFormat(undefined, { style: "percent" }).format;
export const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;

/** Puts `gpu-2` before `gpu-10`. */
export const naturally = new Intl.Collator(undefined, { numeric: true }).compare;

/** Whether one of the names has this lower-case text. @type {(names: string[], text: string) => boolean} */
export const mention = (names, text) => names.some((name) => name?.toLowerCase().includes(text));

/** @type {(count: number, noun: string) => string} */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** As the commands take it. @param {number} time */
export const iso = (time) => new Date(time).toISOString().replace(/\.\d+/, "");

/** @type {(time: string | number, estimated?: boolean) => string} */
export function moment(time, estimated = false) {
  const date = new Date(time);
  return (estimated ? "~" : "") + (date.getFullYear() === new Date().getFullYear() ? thisYear : anyYear)(date);
}

/** Puts the UTC times in a sentence of the server's into the zone of all other times. @param {string} text */
export function localiseTimes(text) {
  return text.replaceAll(/\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ/g, (time) => (Date.parse(time) ? moment(time) : time));
}

/** In its two largest units. @param {number} span */
export function duration(span) {
  const parts = [span / DAY, (span % DAY) / HOUR, (span % HOUR) / MINUTE, (span % MINUTE) / SECOND].map(Math.floor);
  const first = parts.findIndex((part) => part > 0);
  if (first < 0) return "0s";
  return [first, first + 1].flatMap((place) => (parts[place] ? parts[place] + "dhms"[place] : [])).join(" ");
}

/** @param {number} mebibytes */
export const memory = (mebibytes) =>
  mebibytes < 1024 ? `${mebibytes} MiB` : `${number(Math.round(mebibytes / 102.4) / 10)} GiB`;

/** An ID that names one card wherever it is. Any other means something only on its node. */
export const UUID = /^((?:GPU|MIG)-[0-9a-f]{8})(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/;

/** A UUID's start tells cards apart, and every command takes it. @param {string} id */
export const shortID = (id) => id.replace(UUID, "$1");

/** Makes a sentence of the server's easier to read, with local times and short UUIDs. @param {string} text */
export function formatSentence(text) {
  return localiseTimes(text).replaceAll(/\b(?:GPU|MIG)-[0-9a-f-]{36}\b/g, shortID);
}
