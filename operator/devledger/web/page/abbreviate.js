/** Shortens long names so that those which are shown together can still be told apart. */

/** Matches a word with the separators after it. */
const WORD = /[^-_./:]+[-_./:]*|[-_./:]+/g;

/**
 * Replaces the middle of a long name. Generated names differ at their end, so the end gets more room.
 * @type {(name: string, length: number) => string}
 */
export function elideMiddle(name, length) {
  if (name.length <= length) return name;
  const head = Math.floor(length * 0.35);
  return `${name.slice(0, head)}…${name.slice(head + 1 - length)}`;
}

/** Names that one scheme has made begin with the same word, and have as many words. @param {string} name */
function schemeOf(name) {
  const words = name.match(WORD);
  return `${words.length} ${words[0]}`;
}

/**
 * Replaces the words that all the names have in common, except `context` words before each that differs.
 * @type {(namesOfOneScheme: string[], context: number) => string[]}
 */
function elideCommonWords(names, context) {
  const wordLists = names.map((name) => name.match(WORD));
  const differs = wordLists[0].map((word, place) => wordLists.some((words) => words[place] !== word));
  const isKept = differs.map((_, place) => differs.slice(place, place + context + 1).includes(true));
  const labels = [];
  for (const words of wordLists) {
    const label = words.map((word, place) => (isKept[place] ? word : "…")).join("");
    labels.push(label.replace(/[-_./:]*…+/g, "…"));
  }
  return labels;
}

/**
 * Tries several ways to shorten the names, the most readable first.
 * @type {(names: string[], length: number) => string[]}
 */
function abbreviateScheme(names, length) {
  const areUsable = (labels) =>
    new Set(labels).size === names.length && labels.every((label) => label.length <= length);
  const elided = names.map((name) => elideMiddle(name, length));
  if (areUsable(elided)) return elided;

  const differences = elideCommonWords(names, 0);
  const openEnded = differences.map((label) => label.replace(/…$/, ""));
  const shortest = openEnded.map((label) => elideMiddle(label, length));
  return [elideCommonWords(names, 1), differences, shortest].find(areUsable) ?? differences;
}

/**
 * Returns a different label for each name. A label is longer than `length` only if a shorter one would be ambiguous.
 * @type {(names: string[], length: number) => Map<string, string>}
 */
export function abbreviate(names, length) {
  const labels = new Map(names.map((name) => [name, name]));
  const longNames = [...labels.keys()].filter((name) => name.length > length);
  for (const ofScheme of Map.groupBy(longNames, schemeOf).values()) {
    abbreviateScheme(ofScheme, length).forEach((label, place) => labels.set(ofScheme[place], label));
  }
  // Names of different schemes may have got the same label.
  for (const alike of Map.groupBy(longNames, (name) => labels.get(name)).values()) {
    if (alike.length === 1) continue;
    for (const name of alike) labels.set(name, name);
  }
  return labels;
}
