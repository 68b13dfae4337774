// A usual step's time by line, its ops against their floors, and torch.compile's frames.
import { type Costs, report } from "./data";
import { fill, h, note, section } from "./dom";
import { count, duration, percent } from "./format";
import { numeric, table } from "./table";
import { view } from "./view";

const PARTS: Record<string, string> = {
  floor: "is the floor of its ops",
  above_floor: "is ops above their floors",
  other_ops: "is ops with no formula",
  launches: "is launching ops",
  outside_ops: "is outside ops",
};
const TIMED_BY: Record<string, string> = {
  kernels: " Times are the kernels', with the host's where the device waits for it.",
  shapes: " No kernel was recorded, so the GPU's time in each phase is divided by the ops' shapes.",
};

// As findings print a line.
const place = (site: string) => site.split(" in ")[0].replace(/.*\//, "");

function ofStep({ steps, timed_by: timedBy, lines, floors, parts_ns: parts }: Costs) {
  const whole = Object.values(parts).reduce((sum, each) => sum + each, 0);
  const shares = Object.keys(PARTS).filter((part) => parts[part] >= whole / 100);
  return [
    note(
      `For one usual ${view.name} step of the busiest rank, from ${count(steps)} that were recorded in depth. Each table has at most the 20 largest.${TIMED_BY[timedBy] ?? ""}`,
    ),
    lines.length > 0 && h("h3", {}, "By line, with the backward work that each has caused"),
    lines.length > 0 &&
      table(
        "Cost by line",
        lines,
        [
          { title: "Line", value: (row) => row.library_site || row.site },
          { title: "Called from", value: (row) => row.library_site && row.site },
          { title: "Mostly", value: (row) => [row.op, row.module].filter(Boolean).join(" in ") },
          numeric("Forward", (row) => row.forward_ns, duration),
          numeric("Backward", (row) => row.backward_ns, duration),
        ],
        (row) => [`line ${row.site || row.library_site}`],
      ),
    floors.length > 0 && h("h3", {}, "Ops against their floors"),
    floors.length > 0 &&
      note(
        `Of a step, ${shares.map((part) => `${percent(parts[part] / whole)} ${PARTS[part]}`).join(", ")}.`,
      ),
    floors.length > 0 &&
      table("Floors", floors, [
        { title: "Op", value: (row) => row.op },
        { title: "Shapes", value: (row) => row.shapes.replaceAll(", []", "") },
        { title: "Type", value: (row) => row.dtypes.replace(/^\[|[,\]].*/g, "") },
        { title: "Line", value: (row) => place(row.site) },
        numeric("Calls", (row) => row.calls, count),
        numeric("Time", (row) => row.time_ns, duration),
        numeric("Floor", (row) => row.floor_ns, duration),
        { title: "Bound by", value: (row) => row.bound },
      ]),
  ];
}

export function costsSection(): HTMLElement | undefined {
  const { steps, compiled_frames: all } = report.summary;
  const frames = all.filter((each) => each.guard || Object.keys(each.breaks).length);
  if (!frames.length && !steps.some(({ costs }) => costs?.lines.length || costs?.floors.length))
    return undefined;
  const body = h("div", { class: "short" });
  const update = () => {
    const costs = steps.find((each) => each.name === view.name)?.costs;
    fill(body, ...(costs ? ofStep(costs) : []));
  };
  view.on((change) => change === "series" && update());
  update();
  return section(
    "costs",
    "Where the time goes",
    body,
    frames.length > 0 && h("h3", {}, "torch.compile"),
    frames.length > 0 &&
      table(
        "Compiled frames",
        frames,
        [
          { title: "Frame", value: (row) => row.site.replace(/^[^:]*\//, "") },
          {
            title: "Graph breaks",
            value: (row) =>
              Object.entries(row.breaks)
                .map(([site, why]) => `${place(site)}: ${why}`)
                .join("; "),
          },
          numeric("Recompiles", (row) => row.recompiles, count),
          { title: "Last failed guard", value: (row) => row.guard },
          { title: "Eager from", value: (row) => (row.gave_up_at === null ? "" : `step ${row.gave_up_at}`) },
        ],
        (row) => [row.site, ...Object.keys(row.breaks)].map((site) => `compiled ${place(site)}`),
      ),
  );
}
