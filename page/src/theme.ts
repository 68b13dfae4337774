// Canvases cannot use CSS variables, so they read them here and redraw when the theme changes.

const root = document.documentElement;
const listeners: (() => void)[] = [];
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

export const style = (name: string) => getComputedStyle(root).getPropertyValue(`--${name}`).trim();
export const onTheme = (listener: () => void) => listeners.push(listener);

function apply(dark: boolean): void {
  root.dataset.theme = dark ? "dark" : "light";
  for (const listener of listeners) listener();
}

export const toggleTheme = () => apply(root.dataset.theme !== "dark");
prefersDark.addEventListener("change", () => apply(prefersDark.matches));
apply(prefersDark.matches);

// Each is light enough for dark text, and stands out on both backgrounds.
export const INK = "#10151c";
export const PALETTE = [
  "#6aa9e9",
  "#f2a65a",
  "#6cc79b",
  "#e58fb8",
  "#a995e8",
  "#d9c45c",
  "#5fc6d1",
  "#ee8277",
];
const KNOWN = new Map([
  ["forward", 0],
  ["decode", 4],
  ["data", 1],
  ["backward", 2],
  ["prefill", 2],
  ["collective", 3],
  ["optimizer", 4],
  ["gc", 5],
  ["no_grad", 6],
  ["compile", 7],
]);

export function colorOf(name: string): string {
  if (name === "other") return "#a5aebb";
  let hash = 0;
  for (const character of name) hash = (hash * 31 + character.charCodeAt(0)) % 9973;
  return PALETTE[KNOWN.get(name) ?? hash % PALETTE.length];
}
