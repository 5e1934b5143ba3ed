/**
 * Calculates with dates like `2026-03-01`, and reads the ends of a period as the commands take them.
 *
 * A date or a time without an offset is a reading of the clocks in the period's zone. The server turns it into an
 * instant. Here it is held as the instant at which the clocks of UTC have that reading, and is formatted in UTC.
 */

import { DAY, HOUR, MINUTE, SECOND } from "./format.js";

const UNITS = { ms: 1, s: SECOND, m: MINUTE, h: HOUR, d: DAY };
const AGE = /^([\d.]+(ms|s|m|h|d))+$/;
const CLOCK_READING = /^(\d{4}-\d\d)(-\d\d)?(?:[T ](\d\d)(:\d\d(?::\d\d)?)?)?$/i;

/** @typedef {{time: number, timeZone: string}} Reading A time, and the zone in which to format it. */

/** @param {number} time */
const toDate = (time) => new Date(time).toISOString().slice(0, 10);

/** @type {(date: string, days: number) => string} */
export const addDays = (date, days) => toDate(Date.parse(date) + days * DAY);

/** Returns the Monday of the date's week. @param {string} date */
export function startOfWeek(date) {
  const daysSinceMonday = (new Date(date).getUTCDay() + 6) % 7;
  return addDays(date, -daysSinceMonday);
}

/** Returns the first day of the month that is `monthsBack` before the date's. */
export function startOfMonth(date, monthsBack = 0) {
  const day = new Date(date);
  return toDate(Date.UTC(day.getUTCFullYear(), day.getUTCMonth() - monthsBack));
}

/** Returns the date on which the time falls in the zone. @type {(reading: Reading) => string} */
export function dateOf({ time, timeZone }) {
  const format = new Intl.DateTimeFormat("en-US", { timeZone, year: "numeric", month: "2-digit", day: "2-digit" });
  const [month, day, year] = format.format(time).split("/");
  return `${year.padStart(4, "0")}-${month}-${day}`;
}

/** @param {string} timeZone */
export function isKnownZone(timeZone) {
  try {
    new Intl.DateTimeFormat(undefined, { timeZone });
    return true;
  } catch {
    return false;
  }
}

/** @param {string} age Like `1h30m`. */
function parseAge(age) {
  let span = 0;
  for (const [, count, unit] of age.matchAll(/([\d.]+)(ms|s|m|h|d)/g)) span += count * UNITS[unit];
  return span;
}

/**
 * Reads an age, a month, a date or a time. It returns nothing for any other text, which the server then explains.
 * @type {(text: string, timeZone: string, now: number) => Reading | undefined}
 */
export function readEnd(text, timeZone, now) {
  const clockReading = text.match(CLOCK_READING);
  let reading;
  if (AGE.test(text)) {
    reading = { time: Math.max(now - parseAge(text), 0), timeZone };
  } else if (clockReading) {
    const [, month, day = "-01", hour = "00", rest = ":00"] = clockReading;
    reading = { time: Date.parse(`${month}${day}T${hour}${rest}Z`), timeZone: "UTC" };
  } else if (/^\d{4}-.*(Z|[+-]\d\d:?\d\d)$/i.test(text)) {
    reading = { time: Date.parse(text), timeZone };
  }
  return Number.isFinite(reading?.time) ? reading : undefined;
}

/** @param {Reading} reading */
export function formatReading({ time, timeZone }) {
  const options = { timeZone, dateStyle: "medium", timeStyle: "short", hourCycle: "h23" };
  return new Intl.DateTimeFormat(undefined, options).format(time);
}
