// A place in Python code. Only this module shows or compares one.

// `otelprof/views/report/sites.py` has shortened the file and the function. Line 0 is the whole function.
export interface Site {
  file: string;
  line: number;
  function: string;
}

export type MaybeSite = Site | null | undefined;

// As in `model.py:12`.
export function showPlace(site: MaybeSite): string {
  if (!site) return "";
  return site.line ? `${site.file}:${site.line}` : site.file;
}

// As in `model.py:12 in Block.forward`.
export const showSite = (site: MaybeSite) => [showPlace(site), site?.function].filter(Boolean).join(" in ");

export const wholeFunction = (site: Site): Site => ({ ...site, line: 0 });

// Equal sites have equal keys. A key has no line break.
export const siteKey = (site: MaybeSite) => JSON.stringify(site ? [site.file, site.line, site.function] : []);

// A span's site has the file's whole path, and the function without its class.
export function siteOfSpan(details: Map<string, string>): Site | null {
  const file = details.get("code.file.path");
  if (!file) return null;
  return {
    file,
    line: Number(details.get("code.line.number") ?? 0),
    function: details.get("code.function.name") ?? "",
  };
}

export function isAtLine(ofSpan: MaybeSite, site: MaybeSite): boolean {
  if (!ofSpan || !site) return false;
  return ofSpan.line === site.line && `/${ofSpan.file}`.endsWith(`/${site.file}`);
}
