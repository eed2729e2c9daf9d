// The file's graph, a row per layer. Tensors run down lanes beside the rows, so any depth stays readable.

const ROW_HEIGHT = 22;
const WIDEST_LANE = 12;
const WIDEST_LANES = 130;

const stepsOfLayer = new Map();
for (const step of steps) {
  for (const name of step.layers) {
    if (!stepsOfLayer.has(name)) stepsOfLayer.set(name, []);
    stepsOfLayer.get(name).push(step);
  }
}
const stepsOf = (layer) => (layer.kind === "layer" && stepsOfLayer.get(layer.name)) || [];
const slowestOf = (some) => some.reduce((a, b) => (a && a.seconds >= b.seconds ? a : b), null);

/** Each layer takes the leftmost lane that is free, and holds it until its last reader. */
function assignLanes(layers) {
  const lastReader = layers.map((_, row) => row);
  layers.forEach((layer, row) => layer.reads.forEach((source) => (lastReader[source] = row)));
  const busyUntil = [];
  return layers.map((_, row) => {
    const free = busyUntil.findIndex((until) => until <= row);
    const lane = free < 0 ? busyUntil.length : free;
    busyUntil[lane] = lastReader[row];
    return lane;
  });
}

function drawLanes(layers) {
  const lanes = assignLanes(layers);
  const spacing = Math.min(WIDEST_LANE, WIDEST_LANES / (largest(lanes) + 1));
  const x = (row) => 8 + lanes[row] * spacing;
  const y = (row) => (row + 0.5) * ROW_HEIGHT;
  const picture = shape("svg", { width: 20 + largest(lanes) * spacing, height: layers.length * ROW_HEIGHT });
  layers.forEach((layer, row) => {
    for (const source of layer.reads) {
      const turn = `Q${x(source)} ${y(row)} ${x(row)} ${y(row)}`;
      picture.append(shape("path", { d: `M${x(source)} ${y(source)} V${y(row - 0.8)} ${turn}` }));
    }
  });
  layers.forEach((layer, row) => {
    const step = slowestOf(stepsOf(layer));
    picture.append(shape("circle", { cx: x(row), cy: y(row), r: 3.2, class: step ? kindOf(step) : "" }));
  });
  return picture;
}

/** A step's time stands by the first of its layers only, since it cannot be divided among them. */
function costCell(own, shown) {
  const fresh = own.filter((step) => !shown.has(step));
  fresh.forEach((step) => shown.add(step));
  if (!own.length) return element("span");
  const step = slowestOf(own);
  const number = element("small", {}, `#${step.index}${own.length > 1 ? ` +${own.length - 1}` : ""}`);
  const cell = element("span", { class: `cost ${kindOf(step)}` }, number);
  if (fresh.length) shade(cell, sum(fresh, "seconds")).append(timeText(sum(fresh, "seconds")));
  return cell;
}

function layerRow(layer, shown) {
  const before = shown.size;
  const name = nameElement(layer.name);
  name.style.paddingLeft = `${10 * layer.depth}px`;
  const operators = layer.operators.join(", ").replace(/Elementwise\((\w+)\)/g, "$1") || layer.kind;
  const cells = [operators, layer.results.join(" ").replaceAll(", ", ",")].map((text) => element("span", { title: text }, text));
  const row = element("div", { class: "layer" }, name, ...cells, costCell(stepsOf(layer), shown));
  row.classList.toggle("starts", shown.size > before);
  row.onclick = () => choose(slowestOf(stepsOf(layer)), layer);
  return row;
}

function enableSearch(layers, rows) {
  let matches = [];
  let place = 0;
  const visit = () => {
    byId("matches").textContent = byId("search").value && `${Math.min(place + 1, matches.length)} of ${matches.length}`;
    matches[place]?.click();
  };
  byId("search").oninput = (event) => {
    const words = event.target.value.toLowerCase();
    const fits = (layer) => words !== "" && [layer.name, ...layer.operators].join(" ").toLowerCase().includes(words);
    [matches, place] = [rows.filter((row, index) => row.classList.toggle("found", fits(layers[index]))), 0];
    visit();
  };
  byId("search").onkeydown = (event) => {
    if (event.key !== "Enter" || !matches.length) return;
    place = (place + 1) % matches.length;
    visit();
  };
}

function drawGraph() {
  const panel = byId("graph");
  const layers = profile.layers;
  const shown = new Set();
  const rows = layers.map((layer) => layerRow(layer, shown));
  const lanes = drawLanes(layers);
  panel.style.setProperty("--lanes", `${lanes.getAttribute("width")}px`);
  rows.forEach((row) => panel.append(row));
  panel.append(lanes);
  enableSearch(layers, rows);
  onChosen(({ step, layer }) => {
    const others = rows.filter((_, index) => stepsOf(layers[index]).includes(step));
    markRows(panel, layer ? [rows[layers.indexOf(layer)], ...others] : others);
  });
}
