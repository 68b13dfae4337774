import type { Comparison, Measure, Part } from "./data";
import { h, note, section } from "./dom";
import { bytes, count, duration, percent, signed } from "./format";
import { numeric, table } from "./table";

const LISTS = ["phases", "functions", "modules", "ops", "kernels"] as const;

function parts(name: string, rows: Part[]): HTMLElement {
  const change = (row: Part) => row.new_ns - row.base_ns;
  return h(
    "div",
    {},
    h("h3", {}, `${name[0].toUpperCase()}${name.slice(1)}, for a step`),
    table(`Change in ${name}`, rows, [
      { title: "Name", value: (row) => row.name },
      numeric("Base", (row) => row.base_ns, duration),
      numeric("This run", (row) => row.new_ns, duration),
      numeric("Change", change, (time) => signed(time, duration)),
    ]),
  );
}

export function comparisonSection(found: Comparison): HTMLElement {
  const shown = (format: (value: number) => string) => (each: Measure) => ({ ...each, format });
  const { base_ns: base, new_ns, change, interval } = found;
  const measures = [
    ...(base ? [shown(duration)({ name: "step time", base, new: new_ns, change, interval })] : []),
    ...found.throughput.map(shown((rate) => count(rate, 2))),
    ...found.peak_memory.map(shown(bytes)),
  ];
  const tone = found.verdict === "slower" ? "bad" : found.verdict === "faster" ? "good" : "";
  return section(
    "comparison",
    `Against run ${found.base_run_id}`,
    h(
      "article",
      { class: `card ${tone}` },
      h("span", { class: "tag" }, found.verdict),
      h("p", { class: "title" }, found.title),
      ...found.notes.map(note),
    ),
    table("Changes", measures, [
      { title: "Measure", value: (row) => row.name },
      { title: "Base", value: (row) => row.base, show: (row) => row.format(row.base) },
      { title: "This run", value: (row) => row.new, show: (row) => row.format(row.new) },
      numeric(
        "Change",
        (row) => row.change,
        (share) => signed(share, percent),
      ),
      {
        title: "Interval",
        value: (row) => row.interval?.map((share) => signed(share, percent)).join(" to ") ?? "",
      },
    ]),
    base > 0 &&
      note(
        "Phases rest on every step. Functions come from stack samples, and the rest from the few steps that were recorded, so small changes in those may be noise.",
      ),
    h(
      "div",
      { class: "columns short" },
      ...LISTS.map((name) => found[name].length > 0 && parts(name, found[name])),
      found.differences.length > 0 &&
        h(
          "div",
          {},
          h("h3", {}, "What else differs"),
          table("What else differs", found.differences, [
            { title: "Name", value: (row) => row.name },
            { title: "Base", value: (row) => row.base },
            { title: "This run", value: (row) => row.new },
          ]),
        ),
    ),
  );
}
