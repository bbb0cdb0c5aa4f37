// A plot of lines against the step, with its legend, marks and readout.

const GLYPHS = new Map([["spike", "▲"], ["nonfinite", "✕"], ["loss", "■"], ["rollback", "◀"]]);
const glyph = (kind) => GLYPHS.get(kind) ?? "◆";
const [LEFT, RIGHT, LANE, AREA, FOOT] = [58, 8, 15, 190, 22]; // Pixels.

/** `auto` is log over more than a decade. `peaks` is log if the lines' peaks are that far apart. */
function opensOnLog(scale, lines) {
  if (scale === "log") return true;
  let values = lines.map((line) => line.values.filter((value) => value));
  values = scale === "peaks" ? values.map((line) => extent(line)[1]) : values.flat();
  const [low, high] = extent(values);
  return low > 0 && high > 10 * low;
}

class Plot {
  constructor(section, { scale, lines }, runs, view) {
    Object.assign(this, { runs, view, isLog: opensOnLog(scale, lines) });
    this.legend = html("div", { class: "legend" });
    this.image = svg("svg", { "aria-hidden": true });
    this.readout = html("div", { class: "readout", role: "status" });
    const label = section.querySelector("h2").textContent;
    // As an application, it gets the arrow keys even under a screen reader.
    const access = { tabindex: 0, role: "application", "aria-label": label, "aria-describedby": "help" };
    this.frame = html("div", { class: "plot", ...access }, this.image, this.readout);
    section.append(this.legend, this.frame);
    this.listen();
    this.show(lines);
  }

  show(lines) {
    [this.lines, this.hidden] = [lines, new Set()];
    const entries = lines.map((line) => {
      const toggle = (isShown) => {
        this.hidden[isShown ? "delete" : "add"](line);
        this.draw();
      };
      const swatch = html("span", { class: `swatch ${line.style} ${runClass(line.run)}` });
      return checkbox(true, toggle, swatch, this.named(line.run, line.name));
    });
    const kinds = new Set(this.marks().map((mark) => `${glyph(mark.kind)} ${mark.name}`));
    const keys = [...kinds].map((kind) => html("span", { class: "key" }, kind));
    const setLog = (isLog) => {
      this.isLog = isLog;
      this.draw();
    };
    const log = fill(checkbox(this.isLog, setLog, "log scale"), { class: "log" }, []);
    this.legend.replaceChildren(...entries, ...keys, log);
    this.draw();
  }

  named(run, text) {
    return this.runs.length > 1 ? `${this.runs[run].label}: ${text}` : text;
  }

  /** Red, unless the colour has to tell runs apart. */
  alarmClass(run) {
    return this.runs.length > 1 ? runClass(run) : "only";
  }

  shownLines() {
    return this.lines.filter((line) => !this.hidden.has(line));
  }

  shownRuns() {
    return [...new Set(this.shownLines().map((line) => line.run))];
  }

  marks() {
    return this.shownRuns().flatMap((run) => this.runs[run].marks.map((mark) => ({ ...mark, run })));
  }

  /** Every step that has something to read. */
  steps() {
    return this.stops;
  }

  draw() {
    const { view } = this;
    const [lines, marks] = [this.shownLines(), this.marks()];
    const stops = lines.flatMap((line) => (line.style === "level" ? [] : line.steps));
    this.stops = [...new Set(stops.concat(marks.map((mark) => mark.step)))].sort((a, b) => a - b);

    // Each run's incidents have a lane of their own, so that two at one step are both seen.
    const lanes = [...new Set(marks.map((mark) => mark.run))];
    const troubled = this.shownRuns().filter((run) => this.runs[run].troubleStep !== null);
    const top = 6 + LANE * (lanes.length + troubled.length);
    const [bottom, right] = [top + AREA, this.frame.clientWidth - RIGHT];
    const x = (this.x = (step) => LEFT + view.fraction(step) * (right - LEFT));
    const { ticks, y } = valueAxis(lines.flatMap((line) => this.valuesInView(line)), this.isLog, top, bottom);

    // A nested svg clips what a zoom leaves outside.
    const box = { x: LEFT - 3, y: 0, width: Math.max(right - LEFT + 6, 0), height: bottom + 3 };
    const area = svg("svg", { ...box, viewBox: Object.values(box).join(" ") });
    area.append(...lines.flatMap((line) => shapesOf(line, x, y, view)));
    this.cursor = svg("line", { class: "cursor", y1: 0, y2: bottom });
    this.selection = svg("rect", { class: "selection", y: top, height: AREA });
    this.image.setAttribute("height", bottom + FOOT);
    this.image.replaceChildren(
      ...ticks.flatMap((tick) => [
        svg("line", { class: "grid", x1: LEFT, x2: right, y1: y(tick), y2: y(tick) }),
        svg("text", { class: "y-tick", x: LEFT - 6, y: y(tick) + 4, "text-anchor": "end" }, formatValue(tick, 6)),
      ]),
      svg("text", { x: 0, y: bottom + 17 }, "step"),
      ...stepLabels(view, x, bottom + 17),
      area,
      ...this.troubleLines(troubled, LANE * lanes.length, bottom),
      ...marks.filter((mark) => view.holds(mark.step)).map(({ run, step, kind }) => {
        const place = { x: x(step), y: LANE * (lanes.indexOf(run) + 1), "text-anchor": "middle" };
        return svg("text", { class: `mark ${this.alarmClass(run)}`, ...place }, glyph(kind));
      }),
      this.selection,
      this.cursor,
    );
    this.drawCursor();
  }

  valuesInView(line) {
    if (line.style === "level") return line.values;
    const isSeen = (value, index) => value !== null && this.view.holds(line.steps[index]);
    const seen = [line.values, line.low ?? [], line.high ?? []].flatMap((curve) => curve.filter(isSeen));
    if (seen.length || line.steps[0] > this.view.last || line.steps.at(-1) < this.view.first) return seen;
    // The range lies between two points, and the line still crosses it.
    const after = line.steps.findIndex((step) => step > this.view.last);
    return line.values.slice(after - 1, after + 1).filter((value) => value !== null);
  }

  /** Each label has a lane too, clear of the lines. */
  troubleLines(troubled, top, bottom) {
    return troubled.flatMap((run, row) => {
      const step = this.runs[run].troubleStep;
      if (!this.view.holds(step)) return [];
      const [x, side] = [this.x(step), this.view.fraction(step) > 0.5 ? -1 : 1];
      const place = { x: x + 6 * side, y: top + LANE * (row + 1), "text-anchor": side > 0 ? "start" : "end" };
      return svg(
        "g",
        { class: `trouble ${this.alarmClass(run)}` },
        svg("line", { x1: x, x2: x, y1: top + LANE * row + 4, y2: bottom }),
        svg("text", place, `trouble from step ${formatStep(step)}`),
      );
    });
  }

  drawCursor() {
    const { cursor, reader } = this.view;
    const isSeen = cursor !== null && this.view.holds(cursor);
    const x = isSeen ? this.x(cursor) : -10;
    fill(this.cursor, { x1: x, x2: x }, []);
    this.readout.textContent = isSeen && reader === this ? this.read(cursor).join("\n") : "";
    this.readout.classList.toggle("left", this.view.fraction(cursor) > 0.5);
  }

  read(step) {
    const values = this.shownLines()
      .filter((line) => line.style !== "points" || line.steps.includes(step))
      .map((line) => this.named(line.run, `${line.name} ${readLine(line, step)}`));
    const marks = this.marks().filter((mark) => mark.step === step);
    const incidents = marks.map((mark) => this.named(mark.run, `${glyph(mark.kind)} ${mark.name}`));
    return [`Step ${formatStep(step)}`, ...values, ...incidents];
  }

  listen() {
    const { frame, view } = this;
    const offset = (event) => event.clientX - frame.getBoundingClientRect().left;
    const stepAt = (x) => view.stepAt((x - LEFT) / (frame.clientWidth - LEFT - RIGHT));
    const point = (event) => {
      // A pixel may span many steps, so an incident close by draws the cursor to itself.
      const marked = this.marks().map((mark) => mark.step).sort((a, b) => a - b);
      const target = stepAt(offset(event));
      const [stop, mark] = [this.stops, marked].map((steps) => steps[nearest(steps, target)]);
      view.point((Math.abs(this.x(mark) - offset(event)) < 2 ? mark : stop) ?? null, this);
    };
    let dragStart = null;
    frame.addEventListener("pointerdown", (event) => {
      // Only a mouse zooms: a finger has to be able to scroll past the plot.
      if (event.pointerType !== "mouse" || event.button) return;
      dragStart = offset(event);
      frame.setPointerCapture(event.pointerId);
    });
    frame.addEventListener("pointermove", (event) => {
      if (event.pointerType !== "mouse") return;
      point(event);
      if (dragStart === null) return;
      const [from, to] = extent([dragStart, offset(event)]);
      fill(this.selection, { x: from, width: to - from }, []);
    });
    frame.addEventListener("pointerup", (event) => {
      const [from, to] = [dragStart ?? offset(event), offset(event)];
      dragStart = null;
      this.selection.setAttribute("width", 0);
      if (Math.abs(to - from) > 5) view.zoom(stepAt(from), stepAt(to));
      else point(event);
    });
    frame.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && view.point(null));
    frame.addEventListener("blur", () => view.reader === this && view.point(view.cursor));
    frame.addEventListener("dblclick", () => view.zoom());
    onKeys(frame, { ...view.keys(this), n: () => this.nextIncident() });
    view.addEventListener("zoom", () => this.draw());
    view.addEventListener("cursor", () => this.drawCursor());
  }

  nextIncident() {
    const steps = this.marks().map((mark) => mark.step).filter((step) => this.view.holds(step));
    steps.sort((a, b) => a - b);
    if (steps.length) this.view.point(steps.find((step) => step > this.view.cursor) ?? steps[0], this);
  }
}

/** The line's point nearest to `step`, with its own step if that is another. */
function readLine(line, step) {
  if (line.style === "level") return formatValue(line.values[0]);
  const index = nearest(line.steps, step);
  const [value, low, high] = [line.values, line.low, line.high].map((curve) => curve?.[index] ?? null);
  const band = low === null || high === null ? "" : ` (${formatValue(low)} to ${formatValue(high)})`;
  const elsewhere = line.steps[index] === step ? "" : ` at step ${formatStep(line.steps[index])}`;
  return (value === null ? (line.gap ?? "not finite") : formatValue(value) + band) + elsewhere;
}

function shapesOf(line, x, y, view) {
  const path = (kind, d) => svg("path", { class: `${kind} ${runClass(line.run)}`, d });
  if (line.style === "level") {
    return [path("line level", `M${x(view.first)},${y(line.values[0])}H${x(view.last)}`)];
  }
  const trace = (curve, indices) =>
    indices.map((index) => `${x(line.steps[index]).toFixed(1)},${y(curve[index]).toFixed(1)}`).join(" ");
  const pieces = unbrokenPieces(line, view);
  const isSparse = line.style === "points" || pieces.flat().length < 40;
  const dots = isSparse ? pieces.flat() : pieces.filter((piece) => piece.length === 1).flat();
  const shapes = [path("line points", dots.map((index) => `M${trace(line.values, [index])}h0`).join(""))];
  if (line.style !== "points") {
    shapes.push(path(`line ${line.style}`, pieces.map((piece) => `M${trace(line.values, piece)}`).join("")));
  }
  if (line.low) {
    const outline = (piece) => `M${trace(line.high, piece)} ${trace(line.low, [...piece].reverse())}Z`;
    shapes.unshift(path("band", pieces.map(outline).join("")));
  }
  return shapes;
}

/** The indices of the points in view and next to it, split wherever a value is not finite. */
function unbrokenPieces({ steps, values }, view) {
  const pieces = [[]];
  const last = Math.min(nearest(steps, view.last) + 1, steps.length - 1);
  for (let index = Math.max(nearest(steps, view.first) - 1, 0); index <= last; index++) {
    if (values[index] === null) pieces.push([]);
    else pieces.at(-1).push(index);
  }
  return pieces.filter((piece) => piece.length);
}
