"use strict";
// The data, and what all panels share. Text from the model reaches the page only through text nodes.

const byId = (id) => document.getElementById(id);
const profile = JSON.parse(byId("data").textContent);
const steps = profile.steps;
const sum = (items, key) => items.reduce((total, item) => total + item[key], 0);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const smallest = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const slowestSeconds = largest(steps.map((step) => step.seconds));

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const element = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const shape = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const numberText = (number) => Number(number.toPrecision(3)).toLocaleString("en", { maximumFractionDigits: 6 });
const percentText = (share, digits = 0) => (share === null ? "" : `${(100 * share).toFixed(digits)}%`);

function withUnit(number, units) {
  if (number === null) return "";
  const [factor, unit] = units.find(([size]) => number >= size) ?? units.at(-1);
  return `${numberText(number / factor)} ${unit}`;
}
const timeText = (seconds) => withUnit(seconds, [[1, "s"], [1e-3, "ms"], [1e-6, "\u00b5s"], [1e-9, "ns"]]);
const sizeText = (bytes) => withUnit(bytes, [[1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]]);
const gigaOperations = (multiplyAdds) => 2e-9 * multiplyAdds;

const KINDS = { integer: "integer products", float: "float products", moving: "other", elsewhere: "not on cpu" };

function kindOf(step) {
  if (step.backend !== "cpu") return "elsewhere";
  if (step.is_integer) return "integer";
  return step.multiply_adds ? "float" : "moving";
}

// TensorFlow's converter names a layer after all that it merged into it, with the layer's own name first.
const shortName = (name) => name.split(";")[0] || name;

/** One line that loses its start, if it must, since the end of a long name says the most. */
const nameElement = (name) => element("div", { class: "name", title: name }, element("bdi", { dir: "ltr" }, shortName(name)));

const stepText = (step) => `#${step.index} ${step.kernel}, ${timeText(step.seconds)}\n${step.layers.map(shortName).join("\n")}`;

/** Shade the part of a cell that a time is of the slowest step's. */
function shade(cell, seconds) {
  cell.style.setProperty("--part", percentText(Math.min(seconds / slowestSeconds, 1) || 0, 1));
  return cell;
}

/** The chosen step, and the steps that the timeline and the arena's map show. */
const view = { chosen: null, first: 0, last: steps.length - 1 };

/** Tell every panel that the user chose a step, or a layer that may have none. */
function choose(step, layer = null) {
  view.chosen = step;
  document.dispatchEvent(new CustomEvent("chosen", { detail: { step, layer } }));
}
const onChosen = (listener) => document.addEventListener("chosen", (event) => listener(event.detail));

/** Mark these rows alone, and scroll their panel (but never the page) to the first. */
function markRows(panel, rows, scrolls = true) {
  panel.querySelectorAll(".chosen").forEach((row) => row.classList.remove("chosen"));
  rows.forEach((row) => row.classList.add("chosen"));
  if (!rows.length || !scrolls) return;
  const offset = rows[0].getBoundingClientRect().top - panel.getBoundingClientRect().top;
  if (offset < 20 || offset > panel.clientHeight - 20) panel.scrollTop += offset - panel.clientHeight / 3;
}
