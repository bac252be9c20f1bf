// Only one page of cards exists at a time, which keeps a page of ten thousand files responsive.
const PAGE_SIZE = 120;
const STATUS_COLOURS = { done: "#2a2", clear: "#36e", skipped: "#999", failed: "#d33" };
const { files, map } = pageData;
const getSeverity = (file) => (file.status === "failed" ? 2 : (file.haze ?? -1));
const collator = new Intl.Collator(undefined, { numeric: true });
const comparators = {
  worst: (a, b) => getSeverity(b) - getSeverity(a),
  clearest: (a, b) => getSeverity(a) - getSeverity(b),
  name: (a, b) => collator.compare(a.name, b.name),
  slowest: (a, b) => b.seconds - a.seconds,
};
const filesByFootprint = new Map();
let matches = [];
let firstIndex = 0;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function describeStatus(file) {
  const haze = file.haze === null ? "" : `, haze ${file.haze.toFixed(2)}`;
  return file.status + haze + (file.seconds ? `, ${file.seconds.toFixed(1)} s` : "");
}

function createCard(file) {
  const images = file.images.map((src, index) => createElement("img", { src, alt: index ? "After" : "Before" }));
  const caption = [createElement("b", {}, file.name), describeStatus(file), createElement("small", {}, file.note)];
  const children = [createElement("div", {}, ...images), createElement("figcaption", {}, ...caption)];
  return createElement("figure", { className: file.status }, ...children);
}

function showPage(index) {
  firstIndex = index;
  const page = matches.slice(index, index + PAGE_SIZE);
  getElement("cards").replaceChildren(...page.map(createCard));
  getElement("position").textContent = `${page.length ? index + 1 : 0} to ${index + page.length} of ${matches.length}`;
  getElement("previous").disabled = index === 0;
  getElement("next").disabled = index + PAGE_SIZE >= matches.length;
}

function selectFiles(predicate) {
  matches = files.filter(predicate).sort(comparators[getElement("order").value]);
  for (const [footprint, file] of filesByFootprint) footprint.classList.toggle("excluded", !predicate(file));
  showPage(0);
}

function applyFilter() {
  const text = getElement("filter").value.toLowerCase();
  selectFiles((file) => `${file.name} ${file.status}`.toLowerCase().includes(text));
}

function colourFootprints() {
  const isByHaze = getElement("colouring").value === "haze";
  for (const [footprint, file] of filesByFootprint) {
    const hazeColour = file.status === "failed" ? STATUS_COLOURS.failed : (file.colour ?? STATUS_COLOURS.skipped);
    footprint.setAttribute("fill", isByHaze ? hazeColour : STATUS_COLOURS[file.status]);
  }
  getElement("haze-legend").hidden = !isByHaze;
  getElement("status-legend").hidden = isByHaze;
}

function initMap() {
  const layer = getElement("footprints");
  for (const file of files.filter((file) => file.footprint)) {
    const footprint = layer.appendChild(document.createElementNS(layer.namespaceURI, "polygon"));
    footprint.setAttribute("points", file.footprint);
    filesByFootprint.set(footprint, file);
  }
  for (const [status, colour] of Object.entries(STATUS_COLOURS)) {
    getElement("status-legend").append(createElement("span", { style: `color: ${colour}` }, " ■ "), status);
  }
  initViewer(document.querySelector(".viewer"), 4096, (x, y, element) => {
    const file = filesByFootprint.get(element);
    const position = formatDegrees(map.west + x * map.xStep, map.north - y * map.yStep);
    return file ? `${position} · ${file.name}: ${describeStatus(file)}` : position;
  });
  layer.addEventListener("click", (event) => {
    const selected = filesByFootprint.get(event.target);
    if (selected) selectFiles((file) => file === selected);
    else applyFilter();
  });
  getElement("colouring").addEventListener("change", colourFootprints);
  colourFootprints();
}

if (map) initMap();
getElement("order").addEventListener("change", applyFilter);
getElement("filter").addEventListener("input", applyFilter);
getElement("previous").addEventListener("click", () => showPage(firstIndex - PAGE_SIZE));
getElement("next").addEventListener("click", () => showPage(firstIndex + PAGE_SIZE));
applyFilter();
