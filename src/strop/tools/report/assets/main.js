// The totals, the table of steps and the chosen step's details; and starting the page.

function drawHeader() {
  document.title = `${profile.name} - Strop profile`;
  byId("name").textContent = profile.name;
  const inputs = Object.entries(profile.shapes).map(([name, sizes]) => `${name} [${sizes.join(", ")}]`);
  const threads = `${profile.threads} thread${profile.threads === 1 ? "" : "s"}`;
  byId("setting").textContent = [profile.target, threads, `medians of ${profile.calls} calls`, ...inputs].join(" \u00b7 ");
  const totals = {
    "a call": timeText(profile.seconds),
    "of peak": percentText(profile.share_of_peak),
    layers: profile.layers.filter((layer) => layer.kind === "layer").length.toLocaleString("en"),
    steps: steps.length.toLocaleString("en"),
    weights: profile.memory.length && sizeText(sum(profile.memory, "weight_bytes")),
    arena: profile.memory.length && sizeText(sum(profile.memory, "arena_bytes")),
  };
  for (const [name, text] of Object.entries(totals)) {
    if (text) byId("totals").append(element("div", {}, element("dt", {}, name), element("dd", {}, text)));
  }
  for (const kind of new Set(steps.map(kindOf).sort())) byId("legend").append(element("span", { class: kind }, KINDS[kind]));
}

const COLUMNS = [
  { title: "#", key: "index", text: String, ascends: true },
  { title: "kernel", key: "kernel", text: String, ascends: true },
  { title: "time", key: "seconds", text: timeText },
  { title: "share", key: "share_of_time", text: (share) => percentText(share, 1) },
  { title: "of peak", key: "share_of_peak", text: percentText },
];

function drawTable() {
  const table = byId("steps");
  const rows = steps.map((step) => {
    const cells = COLUMNS.map(({ key, text }) => element("td", {}, text(step[key])));
    shade(cells[3], step.seconds).className = `share ${kindOf(step)}`;
    const row = element("tr", { title: stepText(step) }, ...cells);
    row.onclick = () => choose(step);
    return row;
  });
  const headings = COLUMNS.map(({ title, key, ascends }) => {
    const heading = element("th", {}, title);
    heading.onclick = () => {
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", ascends ? "ascending" : "descending");
      const order = (a, b) => ((a[key] > b[key]) - (a[key] < b[key])) * (ascends ? 1 : -1);
      [...steps].sort(order).forEach((step) => table.tBodies[0].append(rows[step.index]));
    };
    return heading;
  });
  table.tHead.rows[0].append(...headings);
  headings[2].click();
  onChosen(({ step }) => markRows(table.parentElement, step ? [rows[step.index]] : []));
}

function stepFacts(step) {
  const rate = step.multiply_adds && `${numberText(gigaOperations(step.multiply_adds / step.seconds))} GOP/s`;
  const parts = (...texts) => texts.filter(Boolean).join(", ");
  return {
    [`step ${step.index}`]: `${step.kernel}, on ${step.backend}`,
    declined: step.declined,
    time: `${timeText(step.seconds)}, ${percentText(step.share_of_time, 1)} of all; fastest ${timeText(step.fastest_seconds)}`,
    work: rate && parts(
      `${step.multiply_adds.toLocaleString("en")} multiply-adds`,
      rate,
      step.share_of_peak && `${percentText(step.share_of_peak)} of peak`,
    ),
    memory: parts(
      step.bytes_moved && `${sizeText(step.bytes_moved)} of tensors and weights`,
      step.arena_bytes && `${sizeText(step.arena_bytes)} alive in the arena`,
    ),
    layers: step.layers.length && element("div", {}, ...step.layers.map(nameElement)),
  };
}

function layerFacts(layer) {
  const own = stepsOf(layer);
  return {
    [layer.kind]: layer.name,
    gives: layer.results.join(", "),
    steps: own.length > 1 && own.map((step) => `#${step.index}`).join(", "),
    step: layer.kind === "layer" && !own.length && "None of its own: it costs nothing, or was merged into another.",
  };
}

function drawDetails({ step, layer }) {
  const facts = Object.entries({ ...(layer && layerFacts(layer)), ...(step && stepFacts(step)) });
  const items = facts.filter(([, text]) => text).flatMap(([name, text]) => [element("dt", {}, name), element("dd", {}, text)]);
  byId("details").replaceChildren(element("dl", {}, ...items));
}

function walkSteps(event) {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const next = move && event.target !== byId("search") && steps[(view.chosen?.index ?? 0) + move];
  if (next) choose(next);
}

drawHeader();
drawGraph();
drawTable();
onChosen(drawDetails);
onChosen(drawCharts);
byId("unzoom").onclick = () => zoom(0, steps.length - 1);
document.onkeydown = walkSteps;
window.onresize = drawCharts;
choose(slowestOf(steps));
