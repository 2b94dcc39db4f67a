"use strict";
// Tokens only ever reach the page through textContent and fillText, so they stay text.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const LABEL_SPACE = 96;
const matrices = data.matrices.map(unpack);
// The row to shade, for each list of row labels: first the one asked for, then the last pointed at.
const rowsChosen = new Map(data.row === null ? [] : [[matrices[data.first]?.rows, data.row]]);
let current = 0, cell = 1, margin = 0;

function unpack(matrix) {
  const binary = atob(matrix.values), bytes = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) bytes[i] = binary.charCodeAt(i);
  const values = new Float32Array(bytes.buffer);
  const largest = values.reduce((most, x) => (Math.abs(x) > most ? Math.abs(x) : most), 0);
  const top = matrix.signed ? largest || 1 : Math.max(1, largest);
  const [rows, columns] = [data.sides[matrix.rows], data.sides[matrix.columns]];
  return { ...matrix, values, top, rows, columns, ramp: data.ramps[matrix.signed ? "signed" : "weights"] };
}

function level(matrix, value) {
  const share = matrix.signed ? (value / matrix.top + 1) / 2 : value / matrix.top;
  return Math.round(share * (matrix.ramp.length - 1));
}

const channels = (colour) => [1, 3, 5].map((i) => parseInt(colour.slice(i, i + 2), 16));

// One pixel for each value. Masked cells, which are NaN, stay clear.
function bitmap(matrix) {
  const canvas = document.createElement("canvas");
  [canvas.width, canvas.height] = [matrix.columns.length, matrix.rows.length];
  const image = new ImageData(canvas.width, canvas.height);
  const ramp = matrix.ramp.map((colour) => [...channels(colour), 255]);
  matrix.values.forEach((value, i) => {
    if (!Number.isNaN(value)) image.data.set(ramp[level(matrix, value)], 4 * i);
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function drawMap(matrix) {
  const canvas = byId("map"), pen = canvas.getContext("2d"), ratio = devicePixelRatio;
  const longest = Math.max(matrix.rows.length, matrix.columns.length);
  const room = Math.min(520, byId("frame").clientWidth - 1.5 * LABEL_SPACE);
  cell = Math.max(1, Math.min(36, Math.floor(room / longest)), longest <= 100 ? 12 : 1);
  margin = cell >= 12 ? LABEL_SPACE : 0;
  const [width, height] = [matrix.columns, matrix.rows].map((side) => side.length * cell);
  const whole = 1.5 * margin + width; // the last column's name leans out to the right
  [canvas.width, canvas.height] = [whole * ratio, (margin + height) * ratio];
  canvas.style.width = `${whole}px`;
  pen.scale(ratio, ratio);
  pen.imageSmoothingEnabled = false;
  pen.drawImage(matrix.bitmap, margin, margin, width, height);
  if (!margin) return;
  pen.font = `${Math.min(13, cell)}px system-ui, sans-serif`;
  pen.fillStyle = getComputedStyle(document.body).color;
  pen.textBaseline = "middle";
  matrix.columns.forEach((name, i) => {
    pen.save();
    pen.translate(margin + (i + 0.5) * cell, margin - 6);
    pen.rotate(-Math.PI / 3);
    pen.fillText(name, 0, 0, margin - 8);
    pen.restore();
  });
  pen.textAlign = "right";
  matrix.rows.forEach((name, i) => pen.fillText(name, margin - 6, margin + (i + 0.5) * cell, margin - 8));
}

function shadeTokens(row) {
  const matrix = matrices[current];
  rowsChosen.set(matrix.rows, row);
  byId("row").textContent = `Row ${row}: ${matrix.rows[row]}`;
  [...byId("tokens").children].forEach((span, column) => {
    const value = matrix.values[row * matrix.columns.length + column];
    const colour = Number.isNaN(value) ? "" : matrix.ramp[level(matrix, value)];
    const [red, green, blue] = colour ? channels(colour) : [];
    span.style.background = colour;
    span.style.color = !colour ? "" : 0.3 * red + 0.59 * green + 0.11 * blue > 135 ? "#10131a" : "#f2f5f9";
    span.classList.toggle("query", matrix.rows === matrix.columns && column === row);
  });
}

function show(index) {
  current = Math.max(0, Math.min(matrices.length - 1, index));
  const matrix = matrices[current];
  byId("name").textContent = /^\d+\.\d+$/.test(matrix.name) ? `Head ${matrix.name}` : matrix.name;
  byId("tokens").replaceChildren(...matrix.columns.map((name, i) => {
    const span = document.createElement("span");
    span.textContent = name;
    if (matrix.rows === matrix.columns) span.onmouseenter = () => shadeTokens(i);
    return span;
  }));
  byId("low").textContent = matrix.signed ? (-matrix.top).toPrecision(3) : "0";
  byId("high").textContent = Number(matrix.top.toPrecision(3));
  byId("ramp").style.background = `linear-gradient(to right, ${matrix.ramp})`;
  [...byId("thumbnails").children].forEach((button, i) => button.setAttribute("aria-current", i === current));
  drawMap(matrix);
  shadeTokens(rowsChosen.get(matrix.rows) ?? matrix.rows.length - 1);
  hideTip();
}

function hideTip() {
  byId("tip").hidden = byId("cursor").hidden = true;
}

function hover(event) {
  const matrix = matrices[current], box = byId("map").getBoundingClientRect();
  const column = Math.floor((event.clientX - box.left - margin) / cell);
  const row = Math.floor((event.clientY - box.top - margin) / cell);
  if (!(column in matrix.columns && row in matrix.rows)) return hideTip();
  const value = matrix.values[row * matrix.columns.length + column];
  const figure = Number.isNaN(value) ? "masked" : value.toPrecision(4);
  const [tip, cursor] = [byId("tip"), byId("cursor")];
  tip.textContent = `${matrix.rows[row]} (${row}) → ${matrix.columns[column]} (${column}): ${figure}`;
  tip.style.cssText = `left: ${event.clientX + 14}px; top: ${event.clientY + 14}px`;
  cursor.style.cssText = `left: ${margin + column * cell}px; top: ${margin + row * cell}px; width: ${cell}px; height: ${cell}px`;
  tip.hidden = cursor.hidden = false;
  shadeTokens(row);
}

function setUpMaps() {
  // Heads are laid out a layer to a row.
  const layerOf = (matrix) => matrix.name.replace(/\.\d+$/, "");
  const inFirstLayer = matrices.filter((matrix) => layerOf(matrix) === layerOf(matrices[0])).length;
  const across = inFirstLayer > 1 ? inFirstLayer : Math.min(2, matrices.length);
  byId("thumbnails").style.cssText = `grid-template-columns: repeat(${across}, auto); --size: ${across > 8 ? 36 : 72}px`;
  matrices.forEach((matrix, i) => {
    const button = document.createElement("button");
    matrix.bitmap = bitmap(matrix);
    button.append(matrix.bitmap, matrix.name);
    button.onclick = () => show(i);
    byId("thumbnails").append(button);
  });
  byId("map").onmousemove = hover;
  byId("map").onmouseleave = hideTip;
  document.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across }[event.key];
    if (step && current + step in matrices && event.target !== byId("slider")) {
      event.preventDefault();
      show(current + step);
    }
  });
  window.onresize = () => drawMap(matrices[current]);
  show(data.first);
}

function setUpSlides() {
  const slides = [...byId("slides").children], slider = byId("slider");
  const turnTo = (index) => {
    slider.value = index; // which keeps it within its range
    slides.forEach((slide, i) => slide.classList.toggle("current", i === slider.valueAsNumber));
  };
  slider.max = slides.length - 1;
  slider.oninput = () => turnTo(slider.valueAsNumber);
  byId("slides").onclick = () => turnTo((slider.valueAsNumber + 1) % slides.length);
  document.addEventListener("keydown", (event) => {
    const step = { ",": -1, ".": 1 }[event.key];
    if (step) turnTo(slider.valueAsNumber + step);
  });
  byId("deck").hidden = slides.length < 2; // one slide says no more than the picture below
  turnTo(0);
}

document.documentElement.classList.toggle("dark", data.dark);
document.title = byId("title").textContent = data.title;
byId("maps").hidden = byId("help").hidden = !matrices.length;
if (matrices.length) setUpMaps();
setUpSlides();
