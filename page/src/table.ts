import { button, type Child, fill, h } from "./dom";

export interface Column<Row> {
  title: string;
  value: (row: Row) => string | number;
  show?: (row: Row) => Child;
}

export const numeric = <Row>(
  title: string,
  value: (row: Row) => number,
  format: (each: number) => string,
): Column<Row> => ({
  title,
  value,
  show: (row) => (value(row) ? format(value(row)) : ""),
});

// A click on a heading sorts by it. Columns that are empty throughout are left out.
// `keysOf` names what a row is evidence for.
export function table<Row>(
  label: string,
  rows: Row[],
  all: Column<Row>[],
  keysOf?: (row: Row) => string[],
): HTMLElement {
  const columns = all.filter((column, at) => at === 0 || rows.some((row) => column.value(row)));
  const isNumber = columns.map((column) => typeof column.value(rows[0]) === "number");
  const align = (at: number) => ({ class: isNumber[at] && at > 0 ? "number" : "" });
  const body = h("tbody");
  const draw = (sorted: Row[]) =>
    fill(
      body,
      ...sorted.map((row) =>
        h(
          "tr",
          keysOf ? { "data-for": keysOf(row).join("\n") } : {},
          ...columns.map((column, at) =>
            h("td", align(at), column.show ? column.show(row) : String(column.value(row))),
          ),
        ),
      ),
    );

  function sortBy(at: number): void {
    const before = headings[at].getAttribute("aria-sort");
    const descends = before ? before === "ascending" : isNumber[at];
    for (const heading of headings) heading.removeAttribute("aria-sort");
    headings[at].setAttribute("aria-sort", descends ? "descending" : "ascending");
    const { value } = columns[at];
    const order = (a: Row, b: Row) =>
      isNumber[at]
        ? Number(value(a)) - Number(value(b))
        : String(value(a)).localeCompare(String(value(b)), "en", { numeric: true });
    draw(rows.toSorted((a, b) => (descends ? order(b, a) : order(a, b))));
  }

  const headings = columns.map((column, at) =>
    h(
      "th",
      { scope: "col", ...align(at) },
      button(column.title, () => sortBy(at)),
    ),
  );
  draw(rows);
  return h(
    "div",
    { class: "scroll", tabindex: "0", role: "group", "aria-label": label },
    h("table", {}, h("thead", {}, h("tr", {}, ...headings)), body),
  );
}
