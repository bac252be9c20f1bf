for (const input of document.querySelectorAll("input[type=range]")) {
  input.addEventListener("input", () => input.closest(".slider, .viewer").style.setProperty("--cut", `${input.value}%`));
}

// Interpolate a square mesh that spans the raster, at fractions `x` and `y` of its size.
function interpolateMesh(mesh, x, y) {
  const last = mesh.length - 1;
  const [column, row] = [x, y].map((fraction) => Math.min(Math.max(Math.floor(fraction * last), 0), last - 1));
  const mix = (a, b, weight) => a + (b - a) * weight;
  const [upper, lower] = [row, row + 1].map((index) => mix(mesh[index][column], mesh[index][column + 1], x * last - column));
  return mix(upper, lower, y * last - row);
}

function describePixel(x, y) {
  const { width, height, projected, degrees } = pageData;
  const parts = [`row ${Math.floor(y)}, column ${Math.floor(x)}`];
  if (projected) {
    const [a, b, c, d, e, f] = projected.transform;
    parts.push(`${(a * x + b * y + c).toFixed(1)}, ${(d * x + e * y + f).toFixed(1)} (${projected.name})`);
  }
  if (degrees) parts.push(formatDegrees(...degrees.map((mesh) => interpolateMesh(mesh, x / width, y / height))));
  return parts.join(" · ");
}

initViewer(document.querySelector(".viewer"), 32, describePixel);
getElement("show-overlay")?.addEventListener("change", (event) => {
  getElement("overlay").style.display = event.target.checked ? "" : "none";
});
