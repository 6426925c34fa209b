// Buttons and forms. Each runs its action once for a click, and shows what went wrong beside itself.
import { make } from "./dom.js";

export const problemLine = () => make("p.problem", { role: "alert" });

// Shows an error in the `.problem` element that is nearest to `place`. With no error, it clears that element.
export function showProblem(place, error) {
  const problem = place.closest(":has(> .problem)")?.querySelector(":scope > .problem");
  problem?.replaceChildren(error?.message ?? "");
  problem?.classList.toggle("outage", Boolean(error?.isOutage));
}

export function clearOutageProblems() {
  for (const problem of document.querySelectorAll(".problem.outage")) showProblem(problem, null);
}

// The control is marked with aria-disabled while its action runs, since `disabled` would take the focus from it.
async function run(control, action) {
  if (control.ariaDisabled) return;
  control.ariaDisabled = "true";
  try {
    showProblem(control, null);
    await action();
  } catch (error) {
    showProblem(control, error);
  }
  control.ariaDisabled = null;
}

export function onClick(element, action) {
  element.addEventListener("click", () => run(element, action));
  return element;
}

export const button = (label, action, properties = {}) =>
  onClick(make("button.quiet", { type: "button", ...properties }, label), action);

export function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    run(form.querySelector("button:not([type=button])"), action);
  });
  return form;
}

// A form's fields, without the blank ones.
export const formValues = (form) => Object.fromEntries([...new FormData(form)].filter(([, value]) => value !== ""));

// By the second click of a double click, the first has often put another button under the pointer.
export function ignoreSecondClicks() {
  const ignore = (event) => {
    if (event.detail < 2 || !event.target.closest("button:not(.repeats)")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  document.addEventListener("click", ignore, { capture: true });
}
