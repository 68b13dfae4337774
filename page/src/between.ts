// Who waits for whom, what collectives cost, and the attempts of a run that was restarted.
import { report } from "./data";
import { h, note, section } from "./dom";
import { bytes, count, duration, percent } from "./format";
import { showSite } from "./site";
import { numeric, table } from "./table";

const PARTS = {
  gap: "Before it began",
  start_up: "Start-up",
  steps: "Steps",
  checkpoint: "Checkpoints",
  after_last_step: "After its last step",
};

export function betweenSection(): HTMLElement | undefined {
  const { waits, summary } = report;
  if (!waits.length && !summary.collectives.length) return undefined;
  return section(
    "collectives",
    "Between ranks",
    waits.length > 0 && h("h3", {}, "Who waits for whom"),
    waits.length > 0 &&
      table(
        "Who waits for whom",
        waits,
        [
          { title: "Ranks", value: (row) => row.who },
          { title: "Are in", value: (row) => row.call },
          { title: "Shape", value: (row) => row.shape },
          { title: "At", value: (row) => showSite(row.site) },
          { title: "Wait for", value: (row) => row.awaited },
        ],
        (row) => row.ranks.map((rank) => `waits ${rank}`),
      ),
    summary.collectives.length > 0 && h("h3", {}, "Collectives in a step, on the average rank"),
    summary.collectives.length > 0 &&
      table(
        "Collectives",
        summary.collectives,
        [
          { title: "Group", value: (row) => row.description || row.process_group || "unknown" },
          { title: "Kind", value: (row) => row.kind },
          numeric("Calls", (row) => row.calls_per_step, count),
          numeric("Size", (row) => row.bytes_per_step, bytes),
          numeric("Waiting", (row) => row.wait_ns_per_step ?? 0, duration),
          numeric("Transfer", (row) => row.transfer_ns_per_step ?? 0, duration),
          numeric(
            "Bus GB/s",
            (row) => (row.bus_bytes_per_second ?? 0) / 1e9,
            (rate) => count(rate, 3),
          ),
          {
            title: "Last most often",
            value: (row) => (row.came_last.length ? `rank ${row.came_last[0][0]}` : ""),
          },
        ],
        () => ["collective"],
      ),
  );
}

export function restartsSection(): HTMLElement | undefined {
  const { attempts, summary } = report;
  if (!attempts.length) return undefined;
  const lost = Object.entries(summary.lost_ns).map(
    ([part, time]) => `${duration(time)} to ${part.replace("_", " ")}`,
  );
  return section(
    "restarts",
    "Restarts",
    note(
      `${summary.goodput === null ? "" : `Goodput is ${percent(summary.goodput)}. `}The run lost ${lost.join(", ")}.`,
    ),
    table(
      "Attempts",
      attempts,
      [
        { title: "Attempt", value: (row) => row.number },
        numeric("Last step", (row) => row.last_step, count),
        ...Object.entries(PARTS).map(([part, title]) =>
          numeric(title, (row: (typeof attempts)[number]) => row.parts_ns[part] ?? 0, duration),
        ),
      ],
      () => ["attempt"],
    ),
  );
}
