// Scales, ticks and the wording of numbers.

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const formatStep = (step) => step.toLocaleString("en-US");

function formatValue(value, digits = 4) {
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  return size && (size < 1e-3 || size >= 1e5) ? rounded.toExponential() : String(rounded);
}

/** Math.min(...values) would overflow the stack on a long run. */
function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) [low, high] = [Math.min(low, value), Math.max(high, value)];
  return [low, high];
}

/** The index of the entry of `sorted` that is closest to `target`. */
function nearest(sorted, target) {
  let [low, high] = [0, sorted.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= target) low = middle;
    else high = middle;
  }
  return target - sorted[low] <= sorted[high] - target ? low : high;
}

/** At most `most` + 1 multiples of 1, 2 or 5 times a power of ten, at least `least` apart. */
function linearTicks(low, high, most, least = 0) {
  const rough = Math.max((high - low) / most, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / gap);
  const count = Math.floor(high / gap) - first + 1;
  return Array.from({ length: count }, (_, index) => (first + index) * gap);
}

/** Ticks between the powers `from` and `to` of ten. */
function logTicks(from, to) {
  const [low, high] = [10 ** from, 10 ** to];
  if (to - from < 1) return linearTicks(low, high, 6);
  if (to - from > 2.5) return linearTicks(from, to, 7, 1).map((power) => 10 ** power);
  return linearTicks(Math.floor(from), to, 7, 1)
    .flatMap((power) => [1, 2, 5].map((factor) => factor * 10 ** power))
    .filter((tick) => tick >= low && tick <= high);
}

/** A y axis that holds `values`. On a log axis, zero and below lie on the bottom edge. */
function valueAxis(values, isLog, top, bottom) {
  const forward = isLog ? Math.log10 : (value) => value;
  let [low, high] = extent(values.map(forward).filter(Number.isFinite));
  if (low > high) [low, high] = [0, 1];
  const margin = 0.05 * (high - low || (isLog ? 1 : Math.abs(high)) || 1);
  [low, high] = [low - margin, high + margin];
  return {
    ticks: isLog ? logTicks(low, Math.min(high, 308)) : linearTicks(low, high, 6),
    y: (value) =>
      isLog && value <= 0 ? bottom : bottom - ((forward(value) - low) / (high - low)) * (bottom - top),
  };
}

function stepLabels(view, x, y) {
  const width = x(view.last) - x(view.first);
  return linearTicks(view.first, view.last, Math.max(width / 70, 3), 1).map((step) => {
    const anchor = step === view.first ? "start" : x(view.last) - x(step) < 25 ? "end" : "middle";
    return svg("text", { class: "x-tick", x: x(step), y, "text-anchor": anchor }, formatStep(step));
  });
}
