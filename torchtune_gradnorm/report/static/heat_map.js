// One run's layers by steps, with a labelled strip for each layer.

const RAMP = [[38, 20, 90], [45, 105, 160], [40, 175, 135], [250, 230, 60]];
const NO_VALUE = [225, 45, 45];
const ZERO = [128, 128, 128];
const rgb = (colour) => `rgb(${colour})`;

const peakSteps = (map, layer) => map.firstSteps.map((first, bucket) => first + layer.offsets[bucket]);

/** One log scale for all `maps`, so that a colour means the same norm in every run. */
function colourScale(maps) {
  const norms = maps.flatMap((map) => map.layers.flatMap((layer) => layer.values));
  const [low, high] = extent(norms.filter((norm) => norm > 0));
  const colour = (norm) => {
    if (!norm) return norm === null ? NO_VALUE : ZERO;
    const place = (Math.log(norm / low) / Math.log(high / low) || 0) * (RAMP.length - 1);
    const stop = Math.min(Math.floor(place), RAMP.length - 2);
    return RAMP[stop].map((from, channel) => from + (RAMP[stop + 1][channel] - from) * (place - stop));
  };
  return { low, high, colour };
}

function colourLegend({ low, high }) {
  const ramp = html("span", { class: "swatch colours" });
  ramp.style.background = `linear-gradient(to right, ${RAMP.map(rgb)})`;
  const key = (colour, text) =>
    html("span", {}, html("span", { class: "swatch", style: `border-top: 0.7rem solid ${rgb(colour)}` }), text);
  const range = low > high ? [] : [formatValue(low), ramp, formatValue(high)];
  const scale = html("span", { class: "colour-scale" }, ...range);
  return html("div", { class: "legend" }, scale, key(ZERO, "zero"), key(NO_VALUE, "no finite value"));
}

class HeatMap {
  row = 0;

  constructor(section, map, scale, view, onChoose) {
    Object.assign(this, { map, scale, view });
    this.rows = map.layers.map((layer) =>
      html("div", { class: "heat-row" }, html("span", {}, layer.label), html("canvas", { height: 1 })),
    );
    this.axis = svg("svg", { height: 20, "aria-hidden": true });
    const label = "Layers by step. The arrow keys read a cell, and Enter plots its layer.";
    this.frame = html("div", { class: "heat-map", tabindex: 0, role: "application", "aria-label": label });
    this.frame.append(...this.rows, html("div", { class: "heat-row axis" }, html("span"), this.axis));
    this.readout = html("p", { class: "readout", role: "status" });
    section.append(colourLegend(scale), this.frame, this.readout);
    this.listen(() => onChoose(map.layers[this.row].name));
    this.draw();
  }

  /** The cursor rests on the steps that had the current row's values. */
  steps() {
    return peakSteps(this.map, this.map.layers[this.row]);
  }

  bucketOf(step) {
    const { lastSteps } = this.map;
    return lastSteps.findIndex((last) => last >= Math.min(step, lastSteps.at(-1)));
  }

  point(row, step) {
    this.row = clamp(row, 0, this.rows.length - 1);
    this.view.point(this.steps()[this.bucketOf(step)], this);
  }

  /** The pixels of each bucket, which reaches back to the end of the one before it. */
  spans(width) {
    const pixel = (step) => Math.round(this.view.fraction(step) * width);
    return this.map.lastSteps.map((last, bucket) => {
      const from = pixel(bucket ? this.map.lastSteps[bucket - 1] : this.map.firstSteps[0] - 1);
      const to = pixel(last);
      return [Math.max(Math.min(from, to - 1), 0), Math.min(to, width)];
    });
  }

  draw() {
    const width = Math.max(this.axis.clientWidth, 1);
    const spans = this.spans(width);
    this.map.layers.forEach(({ values }, row) => {
      const strip = new ImageData(width, 1);
      const painted = new Float64Array(width).fill(-1);
      spans.forEach(([from, to], bucket) => {
        const [height, colour] = [values[bucket] ?? Infinity, this.scale.colour(values[bucket])];
        // Where buckets share a pixel the largest wins, so a narrow screen hides no spike.
        for (let pixel = from; pixel < to; pixel++) {
          if (height <= painted[pixel]) continue;
          painted[pixel] = height;
          strip.data.set([...colour, 255], 4 * pixel);
        }
      });
      const canvas = this.rows[row].lastChild;
      canvas.width = width;
      canvas.getContext("2d").putImageData(strip, 0, 0);
    });
    this.axis.replaceChildren(...stepLabels(this.view, (step) => this.view.fraction(step) * width, 15));
  }

  read() {
    const { cursor, reader } = this.view;
    const isReading = reader === this && cursor !== null;
    this.frame.querySelector(".current")?.classList.remove("current");
    this.readout.textContent = isReading ? this.describe(this.bucketOf(cursor)) : "";
    if (isReading) this.rows[this.row].classList.add("current");
  }

  describe(bucket) {
    const { name, values, offsets } = this.map.layers[this.row];
    const [first, last] = [this.map.firstSteps[bucket], this.map.lastSteps[bucket]];
    const steps = `${formatStep(first)} to ${formatStep(last)}`;
    if (values[bucket] === null) {
      return `${name}: no finite value at ${first === last ? `step ${formatStep(first)}` : `steps ${steps}`}`;
    }
    const peak = `${name}: ${formatValue(values[bucket])} at step ${formatStep(first + offsets[bucket])}`;
    return first === last ? peak : `${peak}, the largest of steps ${steps}`;
  }

  listen(choose) {
    const { view } = this;
    const point = (event) => {
      const row = this.rows.indexOf(event.target.closest(".heat-row"));
      if (row < 0) return;
      const box = this.axis.getBoundingClientRect();
      this.point(row, view.stepAt((event.clientX - box.left) / box.width));
    };
    const moveRow = (by) => () => {
      this.point(this.row + by, view.cursor ?? view.first);
      this.rows[this.row].scrollIntoView({ block: "nearest" });
    };
    this.frame.addEventListener("pointermove", (event) => event.pointerType === "mouse" && point(event));
    this.frame.addEventListener("click", point);
    this.frame.addEventListener("dblclick", choose);
    onKeys(this.frame, { ...view.keys(this), ArrowUp: moveRow(-1), ArrowDown: moveRow(1), Enter: choose });
    view.addEventListener("zoom", () => this.draw());
    view.addEventListener("cursor", () => this.read());
  }
}
