// Keeps the view in the address, so that Back, a reload and a link all bring it back.

type Restore = (state: URLSearchParams) => void;

const restorers: Restore[] = [];
let isRestoring = true;
let state = new URLSearchParams(location.hash.slice(1));
let due = 0;

function write(): void {
  clearTimeout(due);
  history.replaceState(null, "", `#${state}`);
}

// `undefined` removes a key. Browsers limit how often an address may change, so writes are gathered.
export function remember(values: Record<string, string | number | undefined>): void {
  if (isRestoring) return;
  for (const [key, value] of Object.entries(values))
    value === undefined ? state.delete(key) : state.set(key, String(value));
  clearTimeout(due);
  due = setTimeout(write, 150);
}

// What `action` shows becomes an entry of the browser's history.
export function navigate(action: () => void): void {
  write();
  history.pushState(null, "", location.hash || "#");
  action();
  write();
}

export const onRestore = (restorer: Restore, isFirst = false) =>
  isFirst ? restorers.unshift(restorer) : restorers.push(restorer);

export const numberIn = (given: URLSearchParams, key: string) =>
  /^-?[\d.]+$/.test(given.get(key) ?? "") ? Number(given.get(key)) : undefined;

export function restore(): void {
  clearTimeout(due);
  [isRestoring, state] = [true, new URLSearchParams(location.hash.slice(1))];
  for (const restorer of restorers) restorer(state);
  isRestoring = false;
}

addEventListener("popstate", restore);
