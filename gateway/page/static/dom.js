// Building the page's elements. Strings are appended as text, so nothing from the fleet is ever read as markup.
export const part = (id) => document.getElementById(id);

export function make(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

// Runs an action, and shows its failure in the card that it belongs to.
export async function reporting(card, action) {
  const show = (message) => card.querySelector(".problem").replaceChildren(message);
  try {
    show("");
    await action();
  } catch (error) {
    show(error.message);
  }
}

export function button(label, action) {
  const made = Object.assign(make("button", "quiet", label), { type: "button" });
  made.addEventListener("click", () => reporting(made.closest(".card"), action));
  return made;
}

export function onSubmit(form, action) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const submit = form.querySelector("button");
    submit.disabled = true;
    await reporting(form.closest(".card"), action);
    submit.disabled = false;
  });
}

// A form's fields, without the blank ones.
export const filled = (form) => Object.fromEntries([...new FormData(form)].filter(([, value]) => value !== ""));

// A phone shows no heading row, so each cell has its column's name.
export function row(body, ...cells) {
  const headings = body.parentElement.querySelectorAll("th");
  return make("tr", "", ...cells.map((cell, at) => {
    const made = make("td", "", cell);
    if (headings[at].textContent) made.dataset.label = headings[at].textContent;
    return made;
  }));
}

// Takes pairs of a key and an element. Only the children that differ are replaced, so a selection or a focus stays.
export function fill(list, pairs, none) {
  const empty = list.tagName === "TBODY" ? make("tr", "", make("td", "faint", none)) : make(list.tagName === "DIV" ? "p" : "li", "faint", none);
  const wanted = new Map(pairs.length ? pairs : [["", empty]]);
  const shown = new Map([...list.children].map((each) => [each.dataset.key, each]));
  for (const [key, each] of shown) if (!wanted.has(key)) each.remove();
  let place = list.firstElementChild;
  for (const [key, made] of wanted) {
    const element = shown.get(key) ?? made;
    element.dataset.key = key;
    [...made.childNodes].forEach((child, at) => child.isEqualNode(element.childNodes[at]) || element.childNodes[at].replaceWith(child));
    if (element === place) place = place.nextElementSibling;
    else list.insertBefore(element, place);
  }
}

export function offerUnits(select, config, task, preferred) {
  const names = Object.keys(config.units).filter((name) => !task || config.units[name].tasks.includes(`speechfleet.${task}`));
  select.append(...names.sort().map((name) => new Option(name, name, false, name === preferred)));
}

export function save(blob, download) {
  const href = URL.createObjectURL(blob);
  Object.assign(make("a"), { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
