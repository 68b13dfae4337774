export const count = (value: number, digits = 0) =>
  value.toLocaleString("en", { maximumFractionDigits: digits });

const rounded = (value: number) => count(value, Math.abs(value) < 10 ? 2 : Math.abs(value) < 100 ? 1 : 0);

function inUnits(value: number, units: [size: number, name: string][]): string {
  const [size, name] = units.findLast(([each]) => Math.abs(value) >= each) ?? units[0];
  return value === 0 ? "0" : `${rounded(value / size)} ${name}`;
}

export const duration = (nanoseconds: number) =>
  inUnits(nanoseconds, [
    [1, "ns"],
    [1e3, "µs"],
    [1e6, "ms"],
    [1e9, "s"],
    [60e9, "min"],
    [3600e9, "h"],
    [86400e9, "days"],
  ]);

// With enough digits to tell it from a time that is `resolution` away.
export function moment(nanoseconds: number, resolution: number): string {
  const power = Math.min(Math.floor(Math.log10(Math.max(Math.abs(nanoseconds), 1)) / 3), 3);
  const digits = Math.min(Math.max(Math.ceil(3 * power - Math.log10(Math.max(resolution, 1))), 0), 9);
  return nanoseconds
    ? `${count(nanoseconds / 1000 ** power, digits)} ${["ns", "µs", "ms", "s"][power]}`
    : "0";
}

export const bytes = (size: number) =>
  inUnits(size, [
    [1, "B"],
    [2 ** 10, "KiB"],
    [2 ** 20, "MiB"],
    [2 ** 30, "GiB"],
  ]);

// The first of 1, 2, 5, 10 and so on that is at least `rough`.
export function tickFor(rough: number): number {
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * ([1, 2, 5].find((each) => each * power >= rough) ?? 10);
}

export const percent = (share: number) => `${count(100 * share, 1)}%`;

export const signed = (value: number, format: (size: number) => string) =>
  `${value < 0 ? "−" : "+"}${format(Math.abs(value))}`;

export const steps = (first: number, last: number) =>
  first >= last ? `step ${count(first)}` : `steps ${count(first)} to ${count(last)}`;
