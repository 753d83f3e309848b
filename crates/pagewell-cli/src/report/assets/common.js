// The data, and what every part of the page needs. Text enters the page only as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const PARTS = ["live", "padding", "holes", "cached", "pending"];
const RUN_COLOURS = { virtual: "#0f9d76", sliced: "#e8790c", exclusive: "#d6409f", "size-class": "#8a63d2", direct: "#8792a680" };

const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const colourOf = (run) => RUN_COLOURS[run.name.split(" ")[0]] ?? "#b39700";
const sum = (values) => values.reduce((total, value) => total + value, 0);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const count = (value) => Math.round(value).toLocaleString("en-US");
const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const percent = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(1)}%`;

function bytes(value, short = false) {
  const unit = clamp(Math.floor(Math.log2(Math.max(value, 1)) / 10), 0, 6);
  const number = (value / 1024 ** unit).toFixed(unit ? 2 : 0);
  return `${short ? Number(number) : number} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][unit]}`;
}

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function coloured(node, colour, width) {
  Object.assign(node.style, { background: colour }, width && { width });
  return node;
}

const swatch = (colour) => coloured(element("span", { className: "swatch" }), colour);
const keyed = (colour, text) => element("span", {}, swatch(colour), text);

/** Shows a title and rows of [name, value] beside the pointer, or with no content hides them. */
function showTip(event, content) {
  const tip = byId("tip");
  tip.hidden = !content;
  if (!content) return;
  const row = (cells) => element("div", {}, ...cells.map((cell) => element("span", {}, cell)));
  tip.replaceChildren(element("strong", {}, content.title), ...content.rows.map(row));
  const place = (at, size, room) => Math.max(0, at + size + 24 < room ? at + 14 : at - size - 14);
  tip.style.left = "0";
  tip.style.top = `${place(event.clientY, tip.offsetHeight, innerHeight)}px`;
  tip.style.left = `${place(event.clientX, tip.offsetWidth, innerWidth)}px`;
}

