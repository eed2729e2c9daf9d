// The timeline, the arena's map and the roofline. Each is drawn afresh for its panel's size and the current view.

const MARGIN = { left: 52, right: 14, top: 6, bottom: 18 };
const stepStarts = [0];
for (const step of steps) stepStarts.push(stepStarts.at(-1) + step.seconds);

const linear = (low, high, start, end) => (value) => start + ((value - low) / (high - low || 1)) * (end - start);

function logarithmic(low, high, start, end) {
  const scale = linear(Math.log(low), Math.log(high), start, end);
  return (value) => scale(Math.log(value));
}

/** About `count` round numbers in a range, no closer than `least`. */
function roundTicks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least);
  if (!(rough > 0)) return [];
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

/** Powers of ten, with two and five times each where those are few. */
function logarithmicTicks(low, high) {
  const first = Math.floor(Math.log10(low));
  const powers = Array.from({ length: Math.floor(Math.log10(high)) - first + 1 }, (_, index) => 10 ** (first + index));
  const factors = high / low < 200 ? [1, 2, 5] : [1];
  return powers.flatMap((power) => factors.map((factor) => factor * power)).filter((tick) => tick >= low && tick <= high);
}

class Chart {
  constructor(id, bottomMargin = MARGIN.bottom) {
    const panel = byId(id);
    this.picture = shape("svg", { role: "img", "aria-label": id });
    panel.replaceChildren(this.picture);
    [this.left, this.right] = [MARGIN.left, panel.clientWidth - MARGIN.right];
    [this.top, this.bottom] = [MARGIN.top, panel.clientHeight - bottomMargin];
  }

  add(tag, attributes, ...children) {
    return this.picture.appendChild(shape(tag, attributes, ...children));
  }

  label(text, x, y, anchor = "start", attributes = {}) {
    return this.add("text", { x, y, "text-anchor": anchor, ...attributes }, text);
  }

  notice(text) {
    this.label(text, (this.left + this.right) / 2, (this.top + this.bottom) / 2, "middle");
  }

  xAxis(x, ticks, text) {
    for (const tick of ticks) {
      this.add("line", { class: "grid", x1: x(tick), x2: x(tick), y1: this.top, y2: this.bottom + 3 });
      this.label(text(tick), x(tick), this.bottom + 13, x(tick) > this.right - 12 ? "end" : "middle");
    }
  }

  yAxis(y, ticks, text) {
    for (const tick of ticks) {
      this.add("line", { class: "grid", x1: this.left - 3, x2: this.right, y1: y(tick), y2: y(tick) });
      this.label(text(tick), this.left - 6, y(tick) + 3, "end");
    }
  }

  /** A rectangle's attributes, with a gap to its neighbours where there is room for one. */
  static box(left, right, top, bottom) {
    const shrunk = (length) => (length > 3 ? length - 1 : Math.max(length, 0.5));
    return { x: left, y: top, width: shrunk(right - left), height: shrunk(bottom - top) };
  }

  /** A shape that stands for a step, and chooses it. */
  mark(tag, attributes, step, { title = stepText(step), isLight = false, isChosen = step === view.chosen } = {}) {
    const classes = `mark ${kindOf(step)} ${isLight ? "light" : ""} ${isChosen ? "chosen" : ""}`;
    this.add(tag, { ...attributes, class: classes }, shape("title", {}, title)).onclick = () => choose(step);
  }

  /** Shade the chosen step, and let a drag zoom in. `edge(index)` is where a step starts. */
  alongSteps(edge) {
    const column = (from, to) => Chart.box(from, Math.max(to, from + 2), this.top, this.bottom);
    const index = view.chosen?.index;
    if (index >= view.first && index <= view.last) {
      this.picture.prepend(shape("rect", { class: "band", ...column(edge(index), edge(index + 1)) }));
    }
    const place = (event) => event.clientX - this.picture.getBoundingClientRect().left;
    const stepAt = (x) => visibleSteps().findLast((step) => edge(step.index) <= x)?.index ?? view.first;
    this.picture.onpointerdown = (down) => {
      const span = (event) => [place(down), place(event)].sort((a, b) => a - b);
      const sweep = this.add("rect", { class: "sweep" });
      document.onpointermove = (move) => fill(sweep, column(...span(move)), []);
      document.onpointerup = document.onpointercancel = (up) => {
        document.onpointermove = document.onpointerup = document.onpointercancel = null;
        sweep.remove();
        const [from, to] = span(up);
        if (up.type === "pointerup" && to - from > 5) zoom(stepAt(from), stepAt(to));
      };
    };
  }
}

const visibleSteps = () => steps.slice(view.first, view.last + 1);

function drawTimeline() {
  const chart = new Chart("timeline");
  if (!steps.length) return chart.notice("The model has no steps.");
  const [start, end] = [stepStarts[view.first], stepStarts[view.last + 1]];
  const x = linear(start, end, chart.left, chart.right);
  const strip = chart.bottom - 18;
  const highest = Math.max(1, largest(visibleSteps().map((step) => step.share_of_peak)));
  const y = linear(0, highest, strip - 1, chart.top);
  chart.xAxis(x, roundTicks(start, end, (chart.right - chart.left) / 110, end / 200), (at) => (at ? timeText(at) : "0"));
  chart.yAxis(y, roundTicks(0, highest, 3), (share) => percentText(share));
  for (const step of visibleSteps()) {
    const [left, right] = [x(stepStarts[step.index]), x(stepStarts[step.index + 1])];
    if (step.share_of_peak) chart.mark("rect", Chart.box(left, right, y(step.share_of_peak), y(0)), step, { isLight: true });
    chart.mark("rect", Chart.box(left, right, strip, chart.bottom), step);
    const fits = (text) => text.length * 6.2 + 4 < right - left;
    const text = [`${step.index} ${step.kernel}`, `${step.index}`].find(fits);
    if (text) chart.label(text, (left + right) / 2, strip + 12, "middle", { class: "inside" });
  }
  chart.alongSteps((index) => x(stepStarts[index]));
}

function drawArena() {
  const chart = new Chart("arena");
  const isVisible = (block) => block.last >= view.first && block.first <= view.last;
  const blocks = profile.memory.flatMap((part) => part.blocks).filter(isVisible);
  if (!blocks.length) return chart.notice("These steps keep no tensor in an arena of the cpu backend.");
  const highest = largest(blocks.map((block) => block.offset + block.size));
  const x = linear(view.first, view.last + 1, chart.left, chart.right);
  const y = linear(0, highest, chart.bottom, chart.top);
  const numbers = roundTicks(view.first, view.last, (chart.right - chart.left) / 70, 1);
  chart.xAxis((index) => x(index + 0.5), numbers, (index) => `#${index}`);
  chart.yAxis(y, roundTicks(0, highest, 4, 1), sizeText);
  for (const block of blocks) {
    const [left, right] = [x(Math.max(block.first, view.first)), x(Math.min(block.last, view.last) + 1)];
    const maker = steps[block.first];
    const title = `${sizeText(block.size)} at ${block.offset}, until step ${block.last}, from ${stepText(maker)}`;
    const isChosen = view.chosen?.index >= block.first && view.chosen?.index <= block.last;
    const box = Chart.box(left, right, y(block.offset + block.size), y(block.offset));
    chart.mark("rect", box, maker, { title, isLight: true, isChosen });
  }
  chart.alongSteps(x);
}

function drawRoofs(chart, x, y, [leftmost, rightmost], lowest, ceilings) {
  const line = (classes, from, to) =>
    chart.add("path", { class: `roof ${classes}`, d: `M${x(from[0])} ${y(from[1])} L${x(to[0])} ${y(to[1])}` });
  const slopes = { cache: profile.peaks.cache_bytes / 1e9, memory: profile.peaks.memory_bytes / 1e9 };
  const highest = largest(Object.values(ceilings));
  for (const [place, slope] of Object.entries(slopes)) {
    const [from, to] = [Math.max(leftmost, lowest / slope), highest / slope].map((at) => [at, at * slope]);
    line(place === "memory" ? "dashed" : "", from, to);
    const degrees = (Math.atan2(y(to[1]) - y(from[1]), x(to[0]) - x(from[0])) * 180) / Math.PI;
    const transform = `translate(${x(from[0])} ${y(from[1])}) rotate(${degrees})`;
    chart.label(`${place} ${numberText(slope)} GB/s`, 10, place === "memory" ? 12 : -4, "start", { transform });
  }
  for (const [kind, ceiling] of Object.entries(ceilings)) {
    line(kind, [Math.max(leftmost, ceiling / slopes.cache), ceiling], [rightmost, ceiling]);
    chart.label(`${kind} peak ${numberText(ceiling)}`, chart.right, y(ceiling) - 4, "end");
  }
}

function drawRoofline() {
  const chart = new Chart("roofline", 30);
  const measured = steps.filter((step) => step.share_of_peak && step.bytes_moved).sort((a, b) => b.seconds - a.seconds);
  if (!measured.length) return chart.notice("No step on cpu has a known count of multiply-adds.");
  const intensity = (step) => (2 * step.multiply_adds) / step.bytes_moved;
  const rate = (step) => gigaOperations(step.multiply_adds / step.seconds);
  const peakOf = (kind) => gigaOperations(profile.peaks[`${kind}_multiply_adds`]);
  const ceilings = Object.fromEntries(measured.map(kindOf).map((kind) => [kind, peakOf(kind)]));
  const ridges = Object.values(ceilings).flatMap((ceiling) =>
    [profile.peaks.cache_bytes, profile.peaks.memory_bytes].map((bytes) => (ceiling * 1e9) / bytes),
  );
  const across = [...measured.map(intensity), ...ridges];
  const range = [smallest(across) / 4, largest(across) * 3];
  const lowest = Math.min(smallest(measured.map(rate)) / 2, smallest(Object.values(ceilings)) / 20);
  const highest = largest([...measured.map(rate), ...Object.values(ceilings)]) * 1.7;
  const [x, y] = [logarithmic(...range, chart.left, chart.right), logarithmic(lowest, highest, chart.bottom, chart.top)];
  chart.xAxis(x, logarithmicTicks(...range), numberText);
  chart.yAxis(y, logarithmicTicks(lowest, highest), numberText);
  chart.label("operations per byte", (chart.left + chart.right) / 2, chart.bottom + 27, "middle");
  chart.label("GOP/s", 0, 0, "middle", { transform: `translate(9 ${(chart.top + chart.bottom) / 2}) rotate(-90)` });
  drawRoofs(chart, x, y, range, lowest, ceilings);
  for (const step of [...measured.filter((step) => step !== view.chosen), ...measured.filter((step) => step === view.chosen)]) {
    const r = Math.max(2, Math.min(14, 26 * Math.sqrt(step.share_of_time)));
    chart.mark("circle", { cx: x(intensity(step)), cy: y(rate(step)), r }, step, { isLight: true });
  }
}

function drawCharts() {
  drawTimeline();
  drawArena();
  drawRoofline();
}

function zoom(first, last) {
  Object.assign(view, { first, last });
  byId("unzoom").hidden = first === 0 && last === steps.length - 1;
  drawCharts();
}
