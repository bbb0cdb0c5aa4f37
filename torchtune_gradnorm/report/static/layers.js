// The layers' part of the page: the plot of one layer, the rankings and the heat maps.

function layerLines(runs, name) {
  return runs.flatMap(({ heatMap }, run) => {
    const layer = heatMap?.layers.find((candidate) => candidate.name === name);
    if (!layer) return [];
    const steps = peakSteps(heatMap, layer);
    const isThinned = heatMap.firstSteps.some((first, bucket) => first < heatMap.lastSteps[bucket]);
    const label = isThinned ? "norm (peaks)" : "norm";
    return [{ run, name: label, style: "solid", gap: "no finite value", steps, values: layer.values }];
  });
}

function connectRanking(table, onChoose) {
  const body = table.tBodies[0];
  body.addEventListener("click", ({ target }) => target.matches("button") && onChoose(target.textContent));

  // The rows are one stop for Tab, or a large model would take hundreds of presses to pass.
  const setStop = (row) => {
    for (const other of body.rows) other.querySelector("button").tabIndex = other === row ? 0 : -1;
  };
  const moveTo = (sibling) => () => {
    const row = document.activeElement.closest("tr")[sibling];
    if (!row) return;
    setStop(row);
    row.querySelector("button").focus();
  };
  onKeys(body, { ArrowUp: moveTo("previousElementSibling"), ArrowDown: moveTo("nextElementSibling") });
  setStop(body.rows[0]);

  table.tHead.addEventListener("click", ({ target }) => {
    if (!target.matches("button")) return;
    const header = target.parentElement;
    const sign = header.getAttribute("aria-sort") === "descending" ? 1 : -1;
    table.querySelector("[aria-sort]").removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const size = (row) => {
      const value = Number(row.cells[header.cellIndex].textContent);
      return Number.isNaN(value) ? Number.MAX_VALUE : value;
    };
    body.append(...[...body.rows].sort((a, b) => sign * (size(a) - size(b))));
    setStop(body.rows[0]);
  });
}

function showLayers(section, runs, view) {
  const maps = runs.map((run) => run.heatMap).filter(Boolean);
  const select = section.querySelector("select");
  const names = new Set(maps.flatMap((map) => map.layers.map((layer) => layer.name)));
  select.append(...[...names].map((name) => new Option(name, name)));
  select.value = document.querySelector(".ranking tbody button").textContent;

  const plot = new Plot(section, { scale: "log", lines: layerLines(runs, select.value) }, runs, view);
  select.addEventListener("change", () => plot.show(layerLines(runs, select.value)));
  const choose = (name) => {
    select.value = name;
    plot.show(layerLines(runs, name));
    section.scrollIntoView({ block: "nearest" });
  };

  const scale = colourScale(maps);
  runs.forEach(({ heatMap }, run) => {
    if (!heatMap) return;
    const layers = document.getElementById(`layers-${run}`);
    connectRanking(layers.querySelector(".ranking"), choose);
    new HeatMap(layers, heatMap, scale, view, choose);
  });
}
