"use strict";
const { frame, views } = JSON.parse(document.getElementById("canvas").textContent);
const bounds = [[0, 0], [frame.height, frame.width]];
const map = L.map("map", { crs: L.CRS.Simple, minZoom: -20, maxZoom: 3, zoomSnap: 0, attributionControl: false });
map.fitBounds(bounds);
map.setMinZoom(map.getZoom() - 1);
map.zoomControl.setPosition("bottomright");
L.control.scale({ imperial: false }).addTo(map);

const ground = views.find((view) => view.title === "True colour");
if (ground) L.imageOverlay(ground.image, bounds, { alt: ground.title }).addTo(map);
const overlay = L.imageOverlay(views[0].image, bounds, { className: "shown", alt: "The chosen layer" }).addTo(map);
const [choice, opacity, legend, place] = ["layer", "opacity", "legend", "place"].map((id) => document.getElementById(id));

// Users' text enters the page only here, and as text.
function add(parent, tag, className, text) {
  const element = parent.appendChild(document.createElement(tag));
  element.className = className;
  element.textContent = text || "";
  return element;
}

function addShade(parent, shade) {
  add(parent, "span", "swatch").style.background = shade.colour;
  add(parent, "bdi", "", shade.meaning);
}

function show() {
  const view = views[choice.selectedIndex];
  overlay.setUrl(view.image);
  legend.replaceChildren();
  if (view.is_ramp) {
    const colours = view.shades.map((shade) => shade.colour);
    add(legend, "div", "ramp").style.background = `linear-gradient(to right, ${colours.join()})`;
    const ends = add(legend, "div", "ends");
    for (const end of [view.low, view.high]) add(ends, "span", "", end);
  } else {
    for (const shade of view.shades) addShade(add(legend, "div", ""), shade);
  }
  add(legend, "p", "soft", view.note);
}

// Longitude and latitude are known on a lattice over the picture.
function between(lattice, point) {
  const last = lattice.length - 1;
  const [row, column] = [(1 - point.lat / frame.height) * last, (point.lng / frame.width) * last];
  const [top, left] = [row, column].map((at) => Math.max(0, Math.min(last - 1, Math.floor(at))));
  const along = (line) => line[left] + (line[left + 1] - line[left]) * (column - left);
  return along(lattice[top]) + (along(lattice[top + 1]) - along(lattice[top])) * (row - top);
}

function coordinates(point) {
  const digits = frame.width > 2e5 ? 2 : 4;
  const lon = ((between(frame.lon, point) + 540) % 360) - 180;
  return `Latitude ${between(frame.lat, point).toFixed(digits)}, longitude ${lon.toFixed(digits)}`;
}

// Red, green, blue and opacity. They are all 0 outside the picture.
async function pixelAt(view, point) {
  const picture = new Image();
  await new Promise((resolve) => Object.assign(picture, { onload: resolve, src: view.image }));
  const column = Math.floor((point.lng / frame.width) * picture.width);
  const row = Math.floor((1 - point.lat / frame.height) * picture.height);
  const context = Object.assign(document.createElement("canvas"), { width: 1, height: 1 }).getContext("2d");
  context.drawImage(picture, -column, -row);
  return context.getImageData(0, 0, 1, 1).data;
}

// The nearest shade, since some browsers add a little noise to what a page reads from a canvas.
async function shadeAt(view, point) {
  const [red, green, blue, alpha] = await pixelAt(view, point);
  if (alpha < 128) return null;
  const distances = view.shades.map(({ colour }) => {
    const channel = (start) => parseInt(colour.slice(start, start + 2), 16);
    return Math.hypot(channel(1) - red, channel(3) - green, channel(5) - blue);
  });
  return view.shades[distances.indexOf(Math.min(...distances))];
}

async function showValues(point) {
  const layers = views.filter((view) => view.shades.length);
  const shades = await Promise.all(layers.map((view) => shadeAt(view, point)));
  const content = document.createElement("div");
  add(content, "b", "", coordinates(point));
  if (shades.some(Boolean)) {
    const table = add(content, "table", "values");
    layers.forEach((view, index) => {
      const row = add(table, "tr", "");
      add(row, "td", "", view.title);
      const cell = add(row, "td", "");
      if (shades[index]) addShade(cell, shades[index]);
      else cell.textContent = "no value";
    });
  } else {
    add(content, "div", "", "This place is not mapped.");
  }
  const size = map.getSize();
  const width = Math.min(320, size.x - 60);
  // The padding keeps it clear of the zoom buttons.
  const layout = { minWidth: width, maxWidth: width, maxHeight: size.y - 120, autoPanPaddingBottomRight: [5, 85] };
  L.popup(layout).setLatLng(point).setContent(content).openOn(map);
}

map.on("mousemove", ({ latlng }) => (place.textContent = coordinates(latlng)));
map.on("click", ({ latlng }) => showValues(latlng));
for (const view of views) add(choice, "option", "", view.title);
choice.addEventListener("change", show);
opacity.addEventListener("input", () => overlay.setOpacity(opacity.value));
show();
