// From the data that page.py embeds to the plots.

const { runs, plots } = JSON.parse(document.getElementById("data").textContent);
// A rollback, or a step that stopped the run, may lie past the last logged step.
const ends = runs.flatMap((run) => [run.lastStep, run.troubleStep ?? 0, ...run.marks.map((mark) => mark.step)]);
const view = new View(extent(ends)[1]);

connectRangeForm(document.getElementById("range"), view);
for (const plot of plots) new Plot(document.getElementById(plot.key), plot, runs, view);
const layerSection = document.getElementById("layer");
if (layerSection) showLayers(layerSection, runs, view);

let drawnWidth = document.body.clientWidth;
new ResizeObserver(() => {
  if (document.body.clientWidth === drawnWidth) return;
  drawnWidth = document.body.clientWidth;
  requestAnimationFrame(() => view.zoom(view.first, view.last));
}).observe(document.body);
