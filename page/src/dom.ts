// Builds elements. A string always becomes a text node, so no name from the job is read as markup.

import { remember } from "./address";

export type Child = Node | string | null | false | undefined;

export function h<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  attributes: Record<string, string> = {},
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  fill(element, ...children);
  return element;
}

export function fill(element: Element, ...children: Child[]): void {
  element.replaceChildren(...children.filter((child): child is Node | string => Boolean(child)));
}

export function button(label: string, action: () => void, attributes: Record<string, string> = {}) {
  const element = h("button", { type: "button", ...attributes }, label);
  element.addEventListener("click", action);
  return element;
}

export function choice(label: string, options: string[], chosen: number, choose: (index: number) => void) {
  const select = h("select", { "aria-label": label }, ...options.map((each) => h("option", {}, each)));
  select.selectedIndex = chosen;
  select.addEventListener("change", () => choose(select.selectedIndex));
  return h("label", {}, h("span", { class: "quiet" }, label), select);
}

export const section = (id: string, title: string, ...children: Child[]) =>
  h("section", { id, tabindex: "-1" }, h("h2", {}, title), ...children);

export const empty = (text: string) => h("p", { class: "empty" }, text);

export const note = (text: string) => h("p", { class: "quiet" }, text);

export const figure = (label: string, value: string) =>
  h("div", { class: "figure" }, h("dt", {}, label), h("dd", {}, value));

// Moves the keyboard's focus too, to the part that takes keys if there is one.
export function goTo(id: string): void {
  const target = document.getElementById(id);
  target?.scrollIntoView();
  const part =
    target?.querySelector<HTMLElement>(".marked") ?? target?.querySelector<HTMLElement>("[role=application]");
  (part ?? target)?.focus({ preventScroll: true });
  remember({ at: id });
}

export function mark(rows: HTMLElement[]): void {
  for (const row of document.querySelectorAll("tr.marked")) row.classList.remove("marked");
  for (const row of rows) Object.assign(row, { className: "marked", tabIndex: -1 });
  rows[0]?.scrollIntoView({ block: "center" });
  rows[0]?.focus({ preventScroll: true });
  remember({ at: undefined });
}

export function onKeys(element: HTMLElement, actions: Record<string, () => void>): void {
  element.addEventListener("keydown", (event) => {
    if (Object.hasOwn(actions, event.key) && !(event.ctrlKey || event.metaKey || event.altKey)) {
      event.preventDefault();
      actions[event.key]();
    }
  });
}

export function onResize(element: Element, action: () => void): void {
  let width = 0;
  new ResizeObserver(() => {
    if (element.clientWidth !== width) {
      width = element.clientWidth;
      requestAnimationFrame(action);
    }
  }).observe(element);
}

// Sizes a canvas for the screen's density, and clears it.
export function surface(canvas: HTMLCanvasElement, width: number, height: number): CanvasRenderingContext2D {
  const [across, down] = [Math.round(width * devicePixelRatio), Math.round(height * devicePixelRatio)];
  if (canvas.width !== across || canvas.height !== down) {
    [canvas.width, canvas.height] = [across, down];
    canvas.style.height = `${height}px`;
  }
  const context = canvas.getContext("2d") as CanvasRenderingContext2D;
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, width, height);
  context.font = "11px system-ui, sans-serif";
  context.textBaseline = "middle";
  return context;
}
