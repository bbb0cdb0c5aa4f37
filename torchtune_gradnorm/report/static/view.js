// The range of steps and the cursor, which all plots share.

/** Sends `zoom` when the range changes, and `cursor` when the cursor moves. */
class View extends EventTarget {
  cursor = null;

  constructor(lastStep) {
    super();
    this.end = Math.max(lastStep, 1);
    [this.first, this.last] = [0, this.end];
  }

  holds(step) {
    return step >= this.first && step <= this.last;
  }

  /** How far along the range `step` is, from 0 to 1. */
  fraction(step) {
    return (step - this.first) / (this.last - this.first);
  }

  stepAt(fraction) {
    return this.first + clamp(fraction, 0, 1) * (this.last - this.first);
  }

  zoom(from = 0, to = this.end) {
    this.first = clamp(Math.floor(Math.min(from, to)), 0, this.end - 1);
    this.last = clamp(Math.ceil(Math.max(from, to)), this.first + 1, this.end);
    this.dispatchEvent(new Event("zoom"));
  }

  /** `reader` is the plot that spells out its values. The others only draw the cursor. */
  point(step, reader = null) {
    [this.cursor, this.reader] = [step, reader];
    this.dispatchEvent(new Event("cursor"));
  }

  /** The keys that move `reader`'s cursor along its `steps()`, and those that zoom. */
  keys(reader) {
    const move = (by) => () => {
      const steps = reader.steps().filter((step) => this.holds(step));
      if (!steps.length) return;
      const from = this.cursor === null ? -1 : nearest(steps, this.cursor);
      this.point(steps[clamp(from + by, 0, steps.length - 1)], reader);
    };
    const scale = (factor) => () => {
      const centre = clamp(this.cursor ?? this.stepAt(0.5), this.first, this.last);
      const reach = (factor * (this.last - this.first)) / 2;
      this.zoom(centre - reach, centre + reach);
    };
    return {
      ArrowLeft: move(-1),
      ArrowRight: move(1),
      PageUp: move(-20),
      PageDown: move(20),
      Home: move(-Infinity),
      End: move(Infinity),
      Escape: () => this.point(null),
      "+": scale(0.5),
      "=": scale(0.5),
      "-": scale(2),
      0: () => this.zoom(),
    };
  }
}

function connectRangeForm(form, view) {
  const { first, last, all } = form.elements;
  const show = () => ([first.value, last.value] = [view.first, view.last]);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    view.zoom(Number(first.value), Number(last.value || view.end));
  });
  all.addEventListener("click", () => view.zoom());
  view.addEventListener("zoom", show);
  show();
}
