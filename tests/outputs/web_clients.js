// Each function draws a tile store over black, and returns the RGB colour at each [longitude, latitude].

function readColours(canvas, positions) {
  const context = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  context.drawImage(canvas, 0, 0);
  return positions.map(({ x, y }) => [...context.getImageData(x, y, 1, 1).data.slice(0, 3)]);
}

function createContainer() {
  const container = document.createElement("div");
  container.style = "position: relative; width: 160px; height: 160px";
  document.body.replaceChildren(container);
  return container;
}

let widget; // reused, since compiling its shaders takes most of the time

export async function sampleCesium({ url, format, bounds, points, maxLevel }) {
  globalThis.CESIUM_BASE_URL = "/node_modules/cesium/Build/Cesium/";
  const Cesium = await import("/node_modules/cesium/Build/Cesium/index.js");
  widget ??= new Cesium.CesiumWidget(createContainer(), {
    baseLayer: false, // the default one is online
    skyBox: false,
    skyAtmosphere: false,
    msaaSamples: 1,
    useDefaultRenderLoop: false,
    sceneMode: Cesium.SceneMode.SCENE2D,
  });
  const { scene } = widget;
  widget.canvas.style = "width: 160px; height: 160px";
  widget.resize();
  scene.globe.baseColor = Cesium.Color.BLACK;
  scene.globe.showGroundAtmosphere = false;
  scene.imageryLayers.removeAll();
  // A bottom layer is stretched over the entire globe, so the store must not be that.
  const blank = { cells: 0, glowWidth: 0, color: Cesium.Color.BLACK, backgroundColor: Cesium.Color.BLACK };
  scene.imageryLayers.addImageryProvider(new Cesium.GridImageryProvider({ ...blank, canvasSize: 4 }));
  scene.imageryLayers.addImageryProvider(
    format === "tms"
      ? await Cesium.TileMapServiceImageryProvider.fromUrl(url)
      : new Cesium.UrlTemplateImageryProvider({ url, maximumLevel: maxLevel }),
  );
  scene.camera.setView({ destination: Cesium.Rectangle.fromDegrees(...bounds) });
  const deadline = performance.now() + 60_000;
  for (let loadedFrameCount = 0; loadedFrameCount < 3; ) {
    if (performance.now() > deadline) throw new Error(`CesiumJS did not load ${url} within 60 s`);
    await new Promise(requestAnimationFrame);
    widget.render();
    loadedFrameCount = scene.globe.tilesLoaded ? loadedFrameCount + 1 : 0;
  }
  const positions = points.map((point) => scene.cartesianToCanvasCoordinates(Cesium.Cartesian3.fromDegrees(...point)));
  return readColours(widget.canvas, positions);
}

export async function sampleMapLibre({ source, bounds, points }) {
  const maplibre = await import("/node_modules/maplibre-gl/dist/maplibre-gl.mjs");
  const layers = [
    { id: "black", type: "background", paint: { "background-color": "black" } },
    { id: "store", type: "raster", source: "store", paint: { "raster-fade-duration": 0 } },
  ];
  const map = new maplibre.Map({
    container: createContainer(),
    style: { version: 8, sources: { store: { type: "raster", ...source } }, layers },
    bounds,
    attributionControl: false,
    canvasContextAttributes: { preserveDrawingBuffer: true },
  });
  let isIdle = false;
  map.once("idle", () => (isIdle = true));
  // A tile that is missing from the store can be the last to finish, and causes no repaint.
  for (const deadline = performance.now() + 60_000; !isIdle; map.triggerRepaint()) {
    if (performance.now() > deadline) throw new Error("MapLibre did not load the source within 60 s");
    await new Promise((resolve) => setTimeout(resolve, 100));
  }
  const colours = readColours(map.getCanvas(), points.map((point) => map.project(point)));
  map.remove();
  return colours;
}
