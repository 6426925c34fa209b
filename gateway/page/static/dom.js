// Building the page's elements. Strings are appended as text, so nothing from the fleet is ever read as markup.
export const byId = (id) => document.getElementById(id);

// Creates an element. A child that is false, null or empty is left out, so a caller can write `condition && child`.
export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

// Runs an action, and shows any error in the card's `.problem` element.
export async function showingErrors(card, action) {
  const show = (message) => card.querySelector(".problem").replaceChildren(message);
  try {
    show("");
    await action();
  } catch (error) {
    show(error.message);
  }
}

export function button(label, action) {
  const element = Object.assign(make("button", "quiet", label), { type: "button" });
  element.addEventListener("click", () => showingErrors(element.closest(".card"), action));
  return element;
}

export function onSubmit(form, action) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const submit = form.querySelector("button");
    submit.disabled = true;
    await showingErrors(form.closest(".card"), action);
    submit.disabled = false;
  });
}

// A form's fields, without the blank ones.
export const formValues = (form) => Object.fromEntries([...new FormData(form)].filter(([, value]) => value !== ""));

// Builds a table row. On a phone the heading row is hidden, so each cell carries its column's name as a label.
export function tableRow(body, ...cells) {
  const headings = body.parentElement.querySelectorAll("th");
  return make("tr", "", ...cells.map((cell, column) => {
    const element = make("td", "", cell);
    if (headings[column].textContent) element.dataset.label = headings[column].textContent;
    return element;
  }));
}

function placeholder(list, text) {
  if (list.tagName === "TBODY") return make("tr", "", make("td", "faint", text));
  return make(list.tagName === "DIV" ? "p" : "li", "faint", text);
}

// Makes a list's children match `pairs` of [key, element]. Unchanged nodes stay, so a selection or the focus survives.
export function syncList(list, pairs, emptyText) {
  const wanted = new Map(pairs.length ? pairs : [["", placeholder(list, emptyText)]]);
  const shown = new Map([...list.children].map((child) => [child.dataset.key, child]));
  for (const [key, child] of shown) if (!wanted.has(key)) child.remove();
  let cursor = list.firstElementChild;
  for (const [key, fresh] of wanted) {
    const element = shown.get(key) ?? fresh;
    element.dataset.key = key;
    for (const [index, child] of [...fresh.childNodes].entries()) {
      const old = element.childNodes[index];
      if (!child.isEqualNode(old)) old.replaceWith(child);
    }
    if (element === cursor) cursor = cursor.nextElementSibling;
    else list.insertBefore(element, cursor);
  }
}

// Adds an option for each unit that can run `task`, or for every unit if no task is given.
export function addUnitOptions(select, config, task, preferred) {
  const names = Object.keys(config.units).filter((name) => !task || config.units[name].tasks.includes(`speechfleet.${task}`));
  select.append(...names.sort().map((name) => new Option(name, name, false, name === preferred)));
}

export function saveFile(blob, download) {
  const href = URL.createObjectURL(blob);
  Object.assign(make("a"), { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
