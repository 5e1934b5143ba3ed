/** Shortens long names so that those which are shown together can still be told apart. */

/** A name keeps this many of its first characters when the part that differs is in its middle. */
const HEAD_LENGTH = 4;
const MAX_ROUNDS = 3;
const SEPARATOR = /[-_./:]/;

/** Generated names differ at their end, so the end gets more room. @type {(name: string, length: number) => string} */
export function elideMiddle(name, length) {
  if (name.length <= length) return name;
  const head = Math.floor(length * 0.35);
  return `${name.slice(0, head)}…${name.slice(head + 1 - length)}`;
}

/** @param {string[]} names Two or more, all different. */
function findFirstDifference(names) {
  let position = 0;
  while (names.every((name) => name[position] === names[0][position])) position += 1;
  return position;
}

/**
 * Keeps the name's start and the word that has `position`.
 * @type {(name: string, position: number, length: number) => string}
 */
function elideAround(name, position, length) {
  const room = length - HEAD_LENGTH - "……".length;
  let start = position;
  while (start > 0 && position - start < room - 3 && !SEPARATOR.test(name[start - 1])) start -= 1;
  if (start <= HEAD_LENGTH) return `${name.slice(0, length - 1)}…`;
  const rest = name.slice(start);
  return `${name.slice(0, HEAD_LENGTH)}…${rest.length <= room + 1 ? rest : `${rest.slice(0, room)}…`}`;
}

/**
 * Returns a label of at most `length` characters for each name.
 * @type {(names: string[], length: number) => Map<string, string>}
 */
export function abbreviate(names, length) {
  const labels = new Map(names.map((name) => [name, elideMiddle(name, length)]));
  const longNames = [...labels.keys()].filter((name) => name.length > length);
  for (let round = 0; round < MAX_ROUNDS; round += 1) {
    for (const alike of Map.groupBy(longNames, (name) => labels.get(name)).values()) {
      if (alike.length === 1) continue;
      const position = findFirstDifference(alike);
      for (const name of alike) labels.set(name, elideAround(name, position, length));
    }
  }
  return labels;
}
