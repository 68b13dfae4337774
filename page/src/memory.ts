// Memory through a step, stacked by category, with the lines that hold its peak.
import { type Peak, report } from "./data";
import { choice, fill, h, note, onResize, section, surface } from "./dom";
import { bytes, count, duration } from "./format";
import { showSite, siteKey } from "./site";
import { numeric, table } from "./table";
import { onTheme, PALETTE, style } from "./theme";

const CATEGORIES = ["parameters", "gradients", "optimizer state", "activations", "temporary", "unknown"];
const COLORS = [PALETTE[0], PALETTE[2], PALETTE[4], PALETTE[1], PALETTE[3], "#a5aebb"];
const [LEFT, TOP, HEIGHT] = [72, 10, 220];
const CHANGES: Record<string, string> = {
  checkpointing: "activation checkpointing",
  narrower_type: "activations in 16 bits",
  largest_line: "freeing the largest line's tensors",
};

const sum = (sizes: number[]) => sizes.reduce((all, each) => all + each, 0);

function draw(canvas: HTMLCanvasElement, { curve, step_ns: length, offset_ns: top }: Peak): void {
  const context = surface(canvas, canvas.clientWidth, TOP + HEIGHT + 22);
  const width = canvas.clientWidth - LEFT - 8;
  const most = Math.max(...curve.map(([, sizes]) => sum(sizes)), 1);
  // Older snapshots have no times.
  const xOf = (at: number) =>
    LEFT + width * (at < curve.length ? (length ? curve[at][0] / length : at / curve.length) : 1);
  curve.forEach(([, sizes], at) => {
    let y = TOP + HEIGHT;
    sizes.forEach((size, category) => {
      y -= (HEIGHT * size) / most;
      context.fillStyle = COLORS[category];
      context.fillRect(
        Math.floor(xOf(at)),
        y,
        Math.max(Math.ceil(xOf(at + 1) - xOf(at)), 1),
        (HEIGHT * size) / most,
      );
    });
  });
  context.fillStyle = style("text");
  if (length) context.fillRect(LEFT + (width * top) / length, TOP - 6, 1.5, HEIGHT + 6);
  Object.assign(context, { fillStyle: style("quiet"), textAlign: "right" });
  for (const share of [0, 0.5, 1])
    context.fillText(bytes(share * most), LEFT - 6, TOP + (1 - share) * HEIGHT);
  if (length)
    for (const share of [0.25, 0.5, 0.75, 1])
      context.fillText(duration(share * length), LEFT + share * width, TOP + HEIGHT + 12);
}

function sentences(peak: Peak): string {
  const when = peak.step === null ? "" : `, ${duration(peak.offset_ns)} into step ${count(peak.step)}`;
  const saved = Object.entries(peak.savings_bytes).map(
    ([change, size]) => `${bytes(size)} by ${CHANGES[change]}`,
  );
  const drawn = Math.max(...peak.curve.map(([, sizes]) => sum(sizes)));
  return [
    `Tensors peaked at ${bytes(peak.bytes)} on ${peak.device}${drawn < 0.98 * peak.bytes ? `. The recorded step reached ${bytes(drawn)}` : ""}${when}.`,
    peak.largest_batch && `At most a batch of ${count(peak.largest_batch)} would fit.`,
    saved.length > 0 && `The peak would fall by up to ${saved.join(", or ")}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

export function memorySection(): HTMLElement | undefined {
  const { world_size: ranks, peaks: all } = report.summary;
  const peaks = all
    .filter((each) => each.curve.length)
    .sort((a, b) => Number(a.device === "cpu") - Number(b.device === "cpu"));
  if (!peaks.length) return undefined;
  const canvas = h("canvas", { role: "img", "aria-label": "Memory through a step, by category" });
  const [said, holders] = [h("div"), h("div", { class: "short" })];
  let peak = peaks[0];
  const choose = (at: number) => {
    peak = peaks[at];
    fill(said, note(sentences(peak)));
    const rows = table(
      "Holders at the peak",
      peak.holders,
      [
        { title: "Category", value: (row) => row.category.replace("_", " ") },
        numeric("Holds", (row) => row.bytes, bytes),
        { title: "Line", value: (row) => showSite(row.library_site ?? row.site) },
        { title: "From", value: (row) => [row.op, row.module].filter(Boolean).join(" in ") },
        { title: "Largest", value: (row) => row.shape },
      ],
      (row) => [
        `holds ${siteKey(row.site)}`,
        ...(row === peak.holders[0] ? ["holder", `peak ${peak.device}`] : []),
      ],
    );
    fill(holders, rows);
    draw(canvas, peak);
  };
  choose(0);
  onResize(canvas, () => draw(canvas, peak));
  onTheme(() => draw(canvas, peak));
  const legend = CATEGORIES.map((name, at) =>
    h("span", {}, h("i", { style: `background: ${COLORS[at]}` }), name),
  );
  const labels = peaks.map((each) => (ranks > 1 ? `${each.device} of rank ${each.rank}` : each.device));
  return section(
    "memory",
    "Memory at its peak",
    peaks.length > 1 && choice("Device", labels, 0, choose),
    said,
    h(
      "div",
      { class: "columns" },
      h("div", {}, canvas, h("p", { class: "legend quiet" }, ...legend)),
      holders,
    ),
  );
}
