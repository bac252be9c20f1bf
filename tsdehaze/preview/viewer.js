// Pan and zoom for the SVG layers of a ".viewer" element, which share one viewBox.
// `describePoint(x, y, element)` returns the status text for a point in viewBox coordinates.
function initViewer(viewer, maxZoom, describePoint) {
  const viewport = viewer.querySelector(".viewport");
  const layers = viewport.querySelectorAll("svg");
  const status = viewer.querySelector("output");
  const { width, height } = layers[0].viewBox.baseVal;
  const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
  const pointers = new Map();
  let [left, top, zoom, dragDistance] = [0, 0, 1, 0];

  function render() {
    left = clamp(left, 0, width - width / zoom);
    top = clamp(top, 0, height - height / zoom);
    for (const layer of layers) layer.setAttribute("viewBox", `${left} ${top} ${width / zoom} ${height / zoom}`);
    viewport.style.setProperty("--unit", `${width / zoom / viewport.clientWidth}px`);
  }

  // Return the event's position as fractions of the viewport.
  function getPosition(event) {
    const box = viewport.getBoundingClientRect();
    return [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height];
  }

  function zoomBy(factor, [x, y] = [0.5, 0.5]) {
    const next = clamp(zoom * factor, 1, maxZoom);
    left += x * width * (1 / zoom - 1 / next);
    top += y * height * (1 / zoom - 1 / next);
    zoom = next;
    render();
  }

  function panBy(x, y) {
    left += (x * width) / zoom;
    top += (y * height) / zoom;
    render();
  }

  const actions = {
    "+": () => zoomBy(2),
    "-": () => zoomBy(0.5),
    0: () => zoomBy(0),
    ArrowLeft: () => panBy(-0.1, 0),
    ArrowRight: () => panBy(0.1, 0),
    ArrowUp: () => panBy(0, -0.1),
    ArrowDown: () => panBy(0, 0.1),
  };
  for (const button of viewer.querySelectorAll("button")) button.addEventListener("click", actions[button.value]);
  viewport.addEventListener("keydown", (event) => {
    if (!actions[event.key] || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    actions[event.key]();
  });
  viewport.addEventListener("wheel", (event) => {
    if (zoom === 1 && event.deltaY > 0) return; // scroll the page
    event.preventDefault();
    zoomBy(2 ** (-event.deltaY / (event.deltaMode ? 10 : 300)), getPosition(event));
  });
  viewport.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    pointers.set(event.pointerId, event);
    dragDistance = 0;
  });
  addEventListener("pointermove", (event) => {
    const previous = pointers.get(event.pointerId);
    const [x, y] = getPosition(event);
    if (previous) {
      const other = pointers.values().find((pointer) => pointer !== previous);
      const measureDistance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
      const [previousX, previousY] = getPosition(previous);
      if (other) zoomBy(measureDistance(event, other) / (measureDistance(previous, other) || 1), getPosition(other));
      else panBy(previousX - x, previousY - y);
      dragDistance += measureDistance(event, previous);
      pointers.set(event.pointerId, event);
    }
    if (viewport.contains(event.target)) {
      status.textContent = describePoint(left + (x * width) / zoom, top + (y * height) / zoom, event.target);
    }
  });
  for (const type of ["pointerup", "pointercancel"]) addEventListener(type, (event) => pointers.delete(event.pointerId));
  viewport.addEventListener("click", (event) => dragDistance > 4 && event.stopPropagation(), { capture: true });
  new ResizeObserver(render).observe(viewport);
}

function formatDegrees(longitude, latitude) {
  const wrapped = longitude - 360 * Math.round(longitude / 360);
  const format = (value, signs) => `${Math.abs(value).toFixed(6)}° ${signs[value < 0 ? 1 : 0]}`;
  return `${format(latitude, "NS")}, ${format(wrapped, "EW")}`;
}

const getElement = (id) => document.getElementById(id);
const pageData = JSON.parse(getElement("data").textContent);
