// Cutting a segment's text into words with times, and finding the word that is said at a time.

// In a script without spaces, each character is a word.
const UNSPACED = "\\p{sc=Han}\\p{sc=Hiragana}\\p{sc=Katakana}\\p{sc=Thai}\\p{sc=Lao}\\p{sc=Khmer}\\p{sc=Myanmar}";
const WORD = new RegExp(`[${UNSPACED}]\\p{M}*|[^\\s${UNSPACED}]+`, "gu");

// Each word has its `text`, its `offset` in the segment's text, and its `start` and `end` in seconds.
export const timedWords = (segment) => givenWords(segment) ?? estimatedWords(segment);

// Gives null unless the segment's own words make up its whole text.
function givenWords({ text = "", words }) {
  const located = [];
  let cursor = 0;
  for (const { word, start, end } of words ?? []) {
    const offset = text.indexOf(word.trim(), cursor);
    if (offset < 0 || text.slice(cursor, offset).trim()) return null;
    located.push({ text: word.trim(), offset, start, end });
    cursor = offset + word.trim().length;
  }
  return text.slice(cursor).trim() ? null : located;
}

function estimatedWords({ text, start, end }) {
  const timeAt = (offset) => start + ((end - start) * offset) / text.length;
  return [...text.matchAll(WORD)].map(({ 0: word, index }) => ({
    text: word,
    offset: index,
    start: timeAt(index),
    end: timeAt(index + word.length),
  }));
}

// The index of the last of the sorted `items` whose `start` is at most `position`, or -1.
export function lastStartedAt(items, position) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (items[middle].start <= position) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}
