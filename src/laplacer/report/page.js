"use strict";
// Times are ticks: data.ticks of them make the step. Names only ever reach the page as text.
const data = JSON.parse(document.getElementById("data").textContent);
const canvas = document.getElementById("timeline"), tip = document.getElementById("tip");
const LEFT = 170, RIGHT = 12, AXIS = 22, MEMORY_HEIGHT = 52, GAP = 12;
const ROW = Math.max(3, Math.min(24, Math.floor(2400 / data.tracks.length)));
const MEMORY_TOP = AXIS + ROW * data.tracks.length + GAP;
const HEIGHT = MEMORY_TOP + MEMORY_HEIGHT * data.memory.length;
let from = 0, to = data.ticks, dragStart = null;

function withUnit(value, units, digits) {
  const [size, name] = units.find(([size]) => value >= size * 0.9995) ?? units.at(-1);
  return value ? `${+(value / size).toPrecision(digits)} ${name}` : "0";
}
const formatSeconds = (value, digits = 4) => withUnit(value, [[1, "s"], [1e-3, "ms"], [1e-6, "µs"]], digits);
const formatBytes = (value) => withUnit(value, [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [1024, "KiB"], [1, "B"]], 3);
const secondsOf = (ticks) => ticks / data.ticks * data.seconds;
const plotWidth = () => Math.max(1, canvas.clientWidth - LEFT - RIGHT);
const timeAt = (x) => from + Math.max(0, Math.min(1, (x - LEFT) / plotWidth())) * (to - from);

function roundValues(low, high, count) {
  if (!(high > low)) return [low];
  const power = 10 ** Math.floor(Math.log10((high - low) / count));
  const stride = power * [1, 2, 5, 10].find((factor) => factor * power * count >= high - low);
  const first = Math.ceil(low / stride);
  return Array.from({length: Math.floor(high / stride) - first + 1}, (_, i) => (first + i) * stride);
}

function firstAbove(sorted, value) {
  let low = 0, high = sorted.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] > value) high = middle; else low = middle + 1;
  }
  return low;
}

function newPen(element, height) {
  element.style.height = `${height}px`;
  element.width = element.clientWidth * devicePixelRatio;
  element.height = height * devicePixelRatio;
  const pen = element.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return pen;
}

function write(pen, text, x, y, align, color = "#555", room = undefined) {
  pen.fillStyle = color;
  pen.textAlign = align;
  pen.fillText(text, x, y, room);
}

function box(pen, color, x, y, width, height) {
  pen.fillStyle = color;
  pen.fillRect(x, y, width, height);
}

function dashed(pen, color, left, right, y) {
  for (let x = left; x < right; x += 8) box(pen, color, x, Math.round(y), Math.min(5, right - x), 1);
}

// Spans are summed into pixel columns, so that a column's strength is how busy it is at any zoom.
function drawTrack(pen, track, top) {
  const width = Math.ceil(plotWidth()), scale = plotWidth() / (to - from), edges = [];
  const layers = [...data.colors, data.criticalColor].map((color) => ({color, cover: new Float32Array(width + 1)}));
  for (let i = firstAbove(track.finish, from); i < track.start.length && track.start[i] < to; i++) {
    const left = Math.max(0, (track.start[i] - from) * scale), right = Math.min(width, (track.finish[i] - from) * scale);
    for (let x = Math.floor(left); x < right; x++) {
      const part = Math.min(right, x + 1) - Math.max(left, x);
      layers[track.kind[i]].cover[x] += part;
      layers.at(-1).cover[x] += part * track.critical[i];
    }
    if (right - left > 4) edges.push([left, right, i]);
  }
  layers.forEach(({color, cover}, layer) => cover.forEach((part, x) => {
    if (!part) return;
    pen.globalAlpha = Math.min(1, 0.25 + part);
    if (layer < data.colors.length) box(pen, color, LEFT + x, top + ROW * 0.1, 1, ROW * 0.68);
    else box(pen, color, LEFT + x, top + ROW * 0.8, 1, ROW * 0.14);
  }));
  pen.globalAlpha = 1;
  if (ROW < 12) return;
  for (const [left, right, i] of edges) {
    box(pen, "#ffffff90", LEFT + Math.floor(left), top + ROW * 0.1, 1, ROW * 0.68);
    const name = data.names[track.op[i] % data.names.length], ink = track.kind[i] % 3 ? "#222" : "#fff";
    if (right - left > 30 && pen.measureText(name).width < right - left - 8) write(pen, name, LEFT + left + 4, top + ROW * 0.46, "left", ink);
  }
}

// Each column shows the highest level within it, so no peak is lost.
function drawMemory(pen, memory, top) {
  const width = plotWidth(), bottom = top + MEMORY_HEIGHT - 8, peak = memory.bytes.reduce((a, b) => Math.max(a, b));
  const scale = (MEMORY_HEIGHT - 12) / Math.max(memory.limit, peak);
  let next = firstAbove(memory.time, from);
  for (let x = 0; x < width; x++) {
    let level = memory.bytes[next - 1];
    for (const end = from + (x + 1) / width * (to - from); memory.time[next] <= end; next++) level = Math.max(level, memory.bytes[next]);
    box(pen, memory.color + "b0", LEFT + x, bottom - level * scale, 1, level * scale);
  }
  box(pen, "#bbb", LEFT, bottom, width, 1);
  dashed(pen, peak > memory.limit ? data.criticalColor : "#444", LEFT, LEFT + width, bottom - memory.limit * scale);
  write(pen, memory.label, LEFT - 8, top + 14, "right", "#222");
  write(pen, `${formatBytes(peak)} of ${formatBytes(memory.limit)}`, LEFT - 8, top + 30, "right");
}

function drawTimeline(selection) {
  const pen = newPen(canvas, HEIGHT), low = secondsOf(from), high = secondsOf(to);
  for (const seconds of roundValues(low, high, plotWidth() / 90)) {
    const x = LEFT + Math.round((seconds - low) / (high - low || 1) * plotWidth());
    box(pen, "#eee", x, AXIS - 4, 1, HEIGHT - AXIS);
    if (x < LEFT + plotWidth() - 16) write(pen, formatSeconds(seconds, 9), x, 9, "center");
  }
  data.tracks.forEach((track, row) => {
    drawTrack(pen, track, AXIS + row * ROW);
    if (row % Math.ceil(12 / ROW) === 0) write(pen, track.label, LEFT - 8, AXIS + (row + 0.5) * ROW, "right", "#222", LEFT - 8);
  });
  data.memory.forEach((memory, row) => drawMemory(pen, memory, MEMORY_TOP + row * MEMORY_HEIGHT));
  if (selection) box(pen, "#00000022", selection[0], 0, selection[1] - selection[0], HEIGHT);
}

function drawSearch() {
  const element = document.getElementById("search"), pen = newPen(element, 170);
  const left = 64, right = element.clientWidth - 24, top = 10, bottom = 146, end = data.curve.at(-1)[0] || 1;
  const times = data.curve.map(([, time]) => time), high = Math.max(...times) * 1.02, low = Math.min(data.bound, ...times) * 0.95;
  const xOf = (at) => left + at / end * (right - left), yOf = (time) => bottom - (time - low) / (high - low || 1) * (bottom - top);
  for (const time of roundValues(low, high, 5)) {
    box(pen, "#eee", left, Math.round(yOf(time)), right - left, 1);
    write(pen, formatSeconds(time), left - 6, yOf(time), "right");
  }
  for (const at of roundValues(0, end, 6)) write(pen, formatSeconds(at), xOf(at), bottom + 14, "center");
  dashed(pen, "#444", left, right, yOf(data.bound));
  write(pen, "lower bound", left + 4, yOf(data.bound) - 8, "left");
  data.curve.forEach(([at, time], i) => {
    pen.lineTo(xOf(at), yOf(times[Math.max(0, i - 1)]));
    pen.lineTo(xOf(at), yOf(time));
    box(pen, data.colors[0], xOf(at) - 2, yOf(time) - 2, 4, 4);
  });
  pen.strokeStyle = data.colors[0];
  pen.lineWidth = 1.5;
  pen.stroke();
}

function describe(x, y) {
  const time = timeAt(x), slack = 2 * (to - from) / plotWidth();
  const memory = data.memory[Math.floor((y - MEMORY_TOP) / MEMORY_HEIGHT)], track = data.tracks[Math.floor((y - AXIS) / ROW)];
  if (x < LEFT) return "";
  if (memory) return `${formatBytes(memory.bytes[firstAbove(memory.time, time) - 1])} at ${formatSeconds(secondsOf(time))}`;
  const i = track ? firstAbove(track.finish, time) : 0;
  if (!track || !(track.start[i] <= time + slack)) return "";
  const [start, seconds] = [track.start[i], track.finish[i] - track.start[i]].map(secondsOf);
  const part = data.microbatches > 1 ? `, micro-batch ${Math.floor(track.op[i] / data.names.length)}` : "";
  return [
    data.names[track.op[i] % data.names.length] + part,
    `${data.kinds[track.kind[i]]} on ${track.label}${track.critical[i] ? ", critical path" : ""}`,
    `${formatSeconds(seconds)} from ${formatSeconds(start, 6)}, ${formatBytes(track.bytes[i])}`,
  ].join("\n");
}

function show(start, span) {
  span = Math.max(span, 100);
  from = Math.max(0, Math.min(start, data.ticks - span));
  to = from + span;
  drawTimeline();
}

canvas.onpointerdown = (event) => {
  dragStart = event.offsetX;
  if (event.isTrusted) canvas.setPointerCapture(event.pointerId);
};
canvas.onpointermove = (event) => {
  if (dragStart !== null) drawTimeline([dragStart, event.offsetX]);
  tip.textContent = describe(event.offsetX, event.offsetY);
  tip.hidden = !tip.textContent;
  tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${event.clientY + 16}px`;
};
canvas.onpointerup = (event) => {
  const [first, last] = [dragStart ?? event.offsetX, event.offsetX].map(timeAt).sort((a, b) => a - b);
  dragStart = null;
  if (last - first > 4 * (to - from) / plotWidth()) show(first, last - first); else drawTimeline();
};
canvas.onpointerleave = canvas.onpointercancel = () => { tip.hidden = true; dragStart = null; };
canvas.ondblclick = document.getElementById("reset").onclick = () => show(0, data.ticks);
document.getElementById("earlier").onclick = () => show(from - (to - from) / 2, to - from);
document.getElementById("later").onclick = () => show(from + (to - from) / 2, to - from);
onresize = () => { drawTimeline(); drawSearch(); };
onresize();
