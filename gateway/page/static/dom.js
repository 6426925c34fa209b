// Building the page's elements. Strings are appended as text, so nothing from the fleet is ever read as markup.
export const byId = (id) => document.getElementById(id);

// Creates an element from a selector such as "p.faint", its properties if it has any, and its children.
// A child that is false, null or empty is left out, so a caller can write `condition && child`.
export function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".").filter(Boolean);
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

// Leaves an unchanged text alone, so that a selection survives and a screen reader doesn't repeat it.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Builds a table row. On a narrow screen the heading row is hidden, so each cell carries its column's name.
export function tableRow(body, ...cells) {
  const headings = body.parentElement.querySelectorAll("th");
  const row = make("tr", ...cells.map((cell) => make("td", cell)));
  for (const cell of row.cells) cell.dataset.label = headings[cell.cellIndex].textContent;
  return row;
}

// Makes an element's children equal to `children`. Unchanged nodes stay, so a selection, the focus or a click survives.
export function syncChildren(parent, children) {
  const wanted = children.filter(Boolean);
  for (const extra of [...parent.childNodes].slice(wanted.length)) extra.remove();
  for (const [index, fresh] of wanted.entries()) {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old.isEqualNode(fresh)) continue;
    else if (differOnlyInside(old, fresh)) syncChildren(old, [...fresh.childNodes]);
    else old.replaceWith(fresh);
  }
}

// A button with another label has another listener too, so it is never reused.
const differOnlyInside = (old, fresh) => old.nodeName !== "BUTTON" && old.cloneNode().isEqualNode(fresh.cloneNode());

// Puts exactly these elements in `parent`, in order, without moving those that are in place.
export function arrange(parent, elements) {
  const wanted = new Set(elements);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let cursor = parent.firstElementChild;
  for (const element of elements) {
    if (element === cursor) cursor = cursor.nextElementSibling;
    else parent.insertBefore(element, cursor);
  }
}

// Makes a list's rows match `pairs` of [key, row]. The row of a key that is already shown is updated in place.
export function syncList(list, pairs, emptyText) {
  const shown = new Map([...list.children].map((row) => [row.dataset.key, row]));
  const rows = (pairs.length ? pairs : [["", placeholder(list, emptyText)]]).map(([key, fresh]) => {
    const row = shown.get(key) ?? fresh;
    row.dataset.key = key;
    row.ariaCurrent = fresh.ariaCurrent;
    syncChildren(row, [...fresh.childNodes]);
    return row;
  });
  arrange(list, rows);
}

function placeholder(list, text) {
  if (list.tagName === "TBODY") return make("tr.empty", make("td.faint", { colSpan: 9 }, text));
  return make(list.tagName === "DIV" ? "p.faint" : "li.faint", text);
}

// Replaces a select's options, and keeps its choice if that is still offered.
export function setOptions(select, options) {
  const chosen = select.value;
  syncChildren(select, options);
  if ([...select.options].some((option) => option.value === chosen)) select.value = chosen;
}

export function saveFile(blob, name) {
  const href = URL.createObjectURL(blob);
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
