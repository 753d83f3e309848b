// Fills in the figures and tables, and ties the controls to the charts.

const MOMENTS = ["live peak", "reserved peak"];
const LABEL_ROWS = 60;
const map = new PageMap(byId("map"));
const plots = [map];

function tableRow(tag, cells) {
  return element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
}

/** A bar of [colour, value] parts, which is full at `whole`. */
function bar(parts, whole) {
  const part = ([colour, value]) => coloured(element("span", {}), colour, `${(100 * value) / (whole || 1)}%`);
  return element("div", { className: "bar" }, ...parts.map(part));
}

function chip(content, pressed, onclick) {
  return element("button", { ariaPressed: `${pressed}`, onclick }, content);
}

function showFigures(figures) {
  const card = ([name, value, note]) => element("div", {},
    element("span", { className: "muted" }, name), element("strong", {}, value), element("span", { className: "muted" }, note));
  byId("figures").replaceChildren(...figures.map(card));
}

/** Each of `rows` has a name, a split and the cells under `more`. Returns the table's rows. */
function showWaste(subject, more, rows) {
  const widest = Math.max(...rows.map((row) => sum(row.split)));
  const body = rows.map(({ name, split, cells }) => tableRow("td", [
    name, bar(split.map((value, at) => [`var(--${PARTS[at]})`, value]), widest),
    ...[sum(split), ...split].map((value) => (value ? bytes(value) : "–")), ...cells,
  ]));
  byId("waste").replaceChildren(tableRow("th", [subject, "", "reserved", ...PARTS, ...more]), ...body);
  return body;
}

function showMap(moment, when) {
  map.load(moment);
  map.draw();
  byId("map-about").textContent = `${plural(moment.pages, "page")} end to end${when}; a thin line starts a page, or a run of them in a virtual pool.`;
}

function showLabels() {
  const live = report.labels.map((label, at) => ({ ...label, at })).filter((label) => label.count);
  const add = (labels, key) => sum(labels.map((label) => label[key]));
  const rest = live.splice(LABEL_ROWS);
  if (rest.length) live.push({ text: "all the rest", bytes: add(rest, "bytes"), count: add(rest, "count"), at: null });
  const [total, largest] = [add(live, "bytes"), Math.max(...live.map((label) => label.bytes))];
  const highlight = (at) => () => { map.highlight = at; map.draw(); };
  const rows = live.map((label) => Object.assign(tableRow("td", [
    element("span", { className: label.named ? "" : "unnamed" }, label.text),
    bar([["var(--live)", label.bytes]], largest), bytes(label.bytes), percent(label.bytes, total), count(label.count),
  ]), { onpointerenter: highlight(label.at), onpointerleave: highlight(null) }));
  byId("labels").replaceChildren(tableRow("th", ["label or call site", "", "live", "share", "count"]), ...rows);
  if (!report.labels.some((label) => label.named)) {
    byId("labels-hint").textContent = "Nothing has a label, so allocations are grouped by size. Request::label gives one, and so do the stacks of a PyTorch snapshot.";
  }
}

function showSnapshot(moment) {
  const [live, padding, holes, cached] = moment.split;
  const reserved = sum(moment.split);
  const share = (value) => `${percent(value, reserved)} of reserved`;
  document.querySelectorAll(".of-trace").forEach((node) => { node.hidden = true; });
  byId("labels-card").className = "wide";
  byId("labels-title").textContent = "Largest labels";
  byId("about").textContent = `A snapshot of ${plural(sum(report.labels.map((label) => label.count)), "allocation")}`;
  showFigures([
    ["Reserved", bytes(reserved), plural(moment.pages, "page")],
    ["Live", bytes(live), share(live)],
    ["Padding and holes", bytes(padding + holes), share(padding + holes)],
    ["Cached", bytes(cached), share(cached)],
  ]);
  showWaste("pool", [], [...moment.pools, { name: "total", split: moment.split }].map((pool) => ({ ...pool, cells: [] })));
  showMap(moment, "");
}

const efficiency = (run) => (run.peak_reserved ? run.peak_live / run.peak_reserved : 1).toFixed(3);

function showTraceFigures(profile, [first]) {
  const figures = [
    ["Live peak", bytes(profile.peak_live), `after event ${count(profile.peak_at)}`],
    ["Reserved peak", bytes(first.peak_reserved), first.name],
    ["Efficiency", efficiency(first), first.failed_allocs ? `${plural(first.failed_allocs, "request")} failed` : "live peak / reserved peak"],
    ["Driver calls", count(first.storage_calls), `${percent(first.storage_calls, profile.allocs)} of allocations`],
  ];
  if (profile.recorded_peak) {
    const saved = profile.recorded_peak - first.peak_reserved;
    const note = `${first.name} needs ${bytes(Math.abs(saved))} ${saved < 0 ? "more" : "less"}`;
    figures.push(["PyTorch reserved", bytes(profile.recorded_peak), first.failed_allocs ? "at its peak" : note]);
  }
  showFigures(figures);
}

function showTrace(profile, runs) {
  const timeline = new Timeline(byId("timeline"), profile, runs);
  const lifetimes = new Lifetimes(byId("lifetimes"), profile.dots);
  plots.push(timeline, lifetimes);
  byId("about").textContent =
    [plural(profile.events, "event"), plural(profile.allocs, "allocation"), plural(profile.streams, "stream")].join(" · ");
  byId("dot-kinds").append(keyed("var(--live)", "freed"), keyed("var(--holes)", "never freed"));
  byId("series").append(element("span", { className: "legend" }, keyed("var(--live)", "live")), ...timeline.lines.map((line) =>
    chip(keyed(line.colour, line.name), true, (event) => {
      event.currentTarget.ariaPressed = `${(line.shown = !line.shown)}`;
      timeline.draw();
    })));
  showTraceFigures(profile, runs);

  const pick = (picked, when) => {
    const [run, moment] = [runs[picked], runs[picked].moments[when]];
    byId("moments").replaceChildren(...MOMENTS.map((name, at) => chip(`at the ${name}`, at === when, () => pick(picked, at))));
    byId("runs").replaceChildren(...runs.map(({ name }, at) => chip(name, at === picked, () => pick(at, when))));
    const rows = showWaste("strategy", ["efficiency", "calls", "waits", "failed"], runs.map((run) => ({
      name: keyed(colourOf(run), run.name),
      split: run.moments[when].split,
      cells: [efficiency(run), percent(run.storage_calls, profile.allocs), count(run.host_waits), count(run.failed_allocs)],
    })));
    rows.forEach((row, at) => Object.assign(row, { className: at === picked ? "picked" : "", onclick: () => pick(at, when) }));
    Object.assign(byId("failure"), { hidden: !run.first_failure, textContent: `${run.name}: ${run.first_failure}` });
    showMap(moment, `, at the ${MOMENTS[when]}`);
    timeline.marker = { at: moment.at, name: MOMENTS[when] };
    timeline.draw();
  };
  pick(0, 0);
  lifetimes.draw();
}

document.title = `${report.name} · pagewell report`;
byId("name").textContent = report.name;
byId("warnings").append(...report.warnings.map((warning) => element("p", {}, warning)));
byId("parts").append(...PARTS.map((part) => keyed(`var(--${part})`, part)));
showLabels();
if (report.snapshot) showSnapshot(report.snapshot);
else showTrace(report.profile, report.runs);

const drawAll = () => plots.forEach((plot) => plot.draw());
addEventListener("resize", drawAll);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
document.body.dataset.drawnMs = Math.round(performance.now());
