"""Cell statistics of each region: a layer, or the part of a layer that has one label."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce

import numpy as np

from tsdehaze.core.array_store import ArrayStore
from tsdehaze.core.rect import Rect, RectIndex
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.chunked_array import ChunkedArray
from tsdehaze.dehaze.statistics.cells import COUNT, compute_cell_statistics
from tsdehaze.dehaze.statistics.collection import select_imagery
from tsdehaze.mosaic.borders import COLUMN, ROW, measure_borders, merge_borders
from tsdehaze.mosaic.layers import Layer
from tsdehaze.nets.model import CELL_SIZE
from tsdehaze.raster.collar import COLLAR
from tsdehaze.raster.geo.global_grid import get_global_extent
from tsdehaze.raster.profile import Block, RasterProfile
from tsdehaze.raster.sampling import compute_sampling_step, fit_value_range, select_valid_values
from tsdehaze.raster.value_range import ValueRange


@dataclass(frozen=True)
class Region:
    """`cells` holds raw statistics in chunks. Each chunk has a border table beside it in its store."""

    layer_index: int
    label: int
    cells: ChunkedArray
    is_labelled: bool = False
    covering_layers: Mapping[str, int] = field(
        default_factory=dict
    )  # by chunk key: the layer above it, or -1

    @cached_property
    def cell_rect(self) -> Rect:
        return reduce(Rect.union, self.cells.index.rects)


def read_counts(cells: ChunkedArray, cell_rect: Rect) -> np.ndarray:
    """Return each cell's number of valid pixels. Unlike `read_cells`, this includes saturated and black areas."""
    counts = np.zeros(cell_rect.shape, np.float32)
    for index, chunk in cells.iter_chunks(cell_rect):
        counts[index] += chunk[COUNT]
    return counts


def read_borders(cells: ChunkedArray, cell_rect: Rect) -> np.ndarray:
    """Return the merged border table of `cell_rect`."""
    tables = []
    keys = [cells.keys[index] for index in cells.index.find_intersecting(cell_rect.pad(1))]
    # The parts of one chunk share its table.
    for (_, key), array_store in {(id(store), _get_borders_key(key)): store for store, key in keys}.items():
        table = array_store.get(key)
        tables.append(table[cell_rect.contains_points(table[:, [ROW, COLUMN]])])
    return merge_borders(tables)


def merge_region_cells(regions: Sequence[Region]) -> ChunkedArray:
    """Return the statistics of one acquisition, in which a margin that two of its sheets share counts once."""
    by_layer, keys, rects = {region.layer_index: region for region in regions}, [], []
    for region in regions:
        for (array_store, key), rect in zip(region.cells.keys, region.cells.index.rects, strict=True):
            cover = by_layer.get(region.covering_layers.get(key, -1))
            if not (cover and (read_counts(cover.cells, rect) >= array_store.get(key)[COUNT]).all()):
                keys.append((array_store, key))
                rects.append(rect)
    return ChunkedArray(tuple(keys), RectIndex(rects))


def collect_regions(
    layers: Sequence[Layer],
    profile: RasterProfile,
    value_range: ValueRange | None,
    array_store: ArrayStore,
    runner: Runner,
) -> tuple[list[Region], ValueRange]:
    """Read every layer once. Without `value_range`, one is fitted to a sample of all layers."""
    tasks = [(index, chunk) for index, layer in enumerate(layers) for chunk in layer.local_chunks]
    area = sum(chunk.area for _, chunk in tasks)
    collector = _Collector(
        layers,
        RectIndex([layer.rect for layer in layers]),
        get_global_extent(profile),
        0 if value_range else compute_sampling_step(area),
        array_store,
    )
    results = runner.map("survey", collector.measure_chunk, tasks, area)
    rects: dict[tuple[int, int], dict[str, Rect]] = defaultdict(dict)
    covering_layers: dict[tuple[int, int], dict[str, int]] = defaultdict(dict)
    for (index, chunk), (parts, _) in zip(tasks, results, strict=True):
        for label, covering_layer, *edges in parts.tolist():
            key = _format_key(index, chunk, label, Rect(*edges))
            rects[index, label][key] = Rect(*edges).scale_down(CELL_SIZE)
            covering_layers[index, label][key] = covering_layer
    regions = [
        Region(
            *key,
            ChunkedArray.from_store(array_store, chunks),
            layers[key[0]].labels is not None,
            covering_layers[key],
        )
        for key, chunks in sorted(rects.items())
    ]
    return regions, value_range or fit_value_range(np.concatenate([sample for _, sample in results]), profile)


def split_regions(
    layers: Sequence[Layer],
    regions: Sequence[Region],
    profile: RasterProfile,
    array_store: ArrayStore,
    runner: Runner,
) -> list[Region]:
    """Divide `regions`, which were collected before `layers` had labels. Only chunks with a seamline are read again."""
    tasks = [
        (index, chunk) for index, layer in enumerate(layers) if layer.labels for chunk in layer.local_chunks
    ]
    labels = runner.map("label chunks", partial(_find_uniform_label, layers), tasks)
    mixed_chunks, uniform_labels = defaultdict(list), {}
    for (index, chunk), label in zip(tasks, labels, strict=True):
        if label is None:
            mixed_chunks[index].append(chunk)
        else:
            uniform_labels[chunk.name, index] = label
    mixed_layers = [replace(layer, local_chunks=mixed_chunks[index]) for index, layer in enumerate(layers)]
    measured, _ = collect_regions(mixed_layers, profile, profile.value_range, array_store, runner)
    parts: dict[tuple[int, int], list[tuple[tuple[ArrayStore, str], Rect]]] = defaultdict(list)
    covering_layers: dict[int, dict[str, int]] = defaultdict(dict)
    for region in measured:
        parts[region.layer_index, region.label] += zip(
            region.cells.keys, region.cells.index.rects, strict=True
        )
    for region in regions:
        index = region.layer_index
        covering_layers[index] |= region.covering_layers
        for key, rect in zip(region.cells.keys, region.cells.index.rects, strict=True):
            label = (
                uniform_labels.get((_get_chunk_name(key[1]), index)) if layers[index].labels else region.label
            )
            if label is not None:
                parts[index, label].append((key, rect))
    return [
        Region(
            index,
            label,
            ChunkedArray(tuple(key for key, _ in chunks), RectIndex([rect for _, rect in chunks])),
            layers[index].labels is not None,
            covering_layers[index],
        )
        for (index, label), chunks in sorted(parts.items())
    ]


def _find_uniform_label(layers: Sequence[Layer], task: tuple[int, Rect]) -> int | None:
    """Return the label of a chunk if no seamline crosses or touches it."""
    layer, chunk = layers[task[0]], task[1]
    assert layer.labels is not None
    labels = layer.labels.read(chunk.pad(1).intersect(Rect.from_size(*layer.rect.shape)))
    return labels if isinstance(labels, int) else None


@dataclass(frozen=True)
class _Collector:
    layers: Sequence[Layer]
    index: RectIndex  # of the layers' rectangles
    extent: Rect
    sample_step: int  # 0 if no sample is needed
    array_store: ArrayStore

    def measure_chunk(self, task: tuple[int, Rect]) -> tuple[np.ndarray, np.ndarray]:
        """Store a chunk's statistics. Return rows of (label, covering layer, *rectangle), and a sample of colours."""
        (index, chunk), array_store = task, self.array_store
        parts_key, sample_key = (f"{prefix}_{index}_{chunk.name}" for prefix in ("parts", "sample"))
        if array_store.contains_key(parts_key) and array_store.contains_key(sample_key):
            parts = np.array(array_store.get(parts_key))
            keys = [_format_key(index, chunk, label, Rect(*edges)) for label, _, *edges in parts.tolist()]
            if all(map(array_store.contains_key, {*keys, *map(_get_borders_key, keys)})):
                return parts, np.array(array_store.get(sample_key))
        layer, rows = self.layers[index], []
        rect = chunk.translate(layer.rect.top, layer.rect.left)
        block = _read_imagery(layer, rect)
        inset = 1 if layer.labels else 0  # within one file, a lossy codec mixes the pixels beside a seamline
        for label, bounds, view in () if block.is_empty else layer.split_by_label(block, rect):
            array_store.put(
                _get_borders_key(_format_key(index, chunk, label, bounds)),
                measure_borders(*view, bounds, inset),
            )
            for covering_layer, part in self._split_by_cover(index, bounds):
                if not (part_view := view.get_view(part.to_slices(bounds))).is_empty:
                    array_store.put(
                        _format_key(index, chunk, label, part), compute_cell_statistics(*part_view, part)
                    )
                    rows.append((label, covering_layer, *part))
        row_slice, column_slice = (
            slice((origin - start) % self.sample_step, None, self.sample_step)
            if self.sample_step
            else slice(0)
            for origin, start in zip(self.extent[:2], rect[:2], strict=True)
        )
        parts, sample = (
            np.array(rows, np.int64).reshape(-1, 6),
            select_valid_values(block.get_view((row_slice, column_slice))),
        )
        array_store.put(sample_key, sample)
        array_store.put(parts_key, parts)
        return parts, sample

    def _split_by_cover(self, index: int, rect: Rect) -> Iterator[tuple[int, Rect]]:
        """Yield parts of `rect`, each with the topmost later layer whose rectangle contains it, or -1."""
        remaining = [rect]
        for later in reversed(self.index.find_intersecting(rect)) if not self.layers[index].labels else ():
            if later > index:
                cover = self.index.rects[later]
                yield from (
                    (later, part.intersect(cover)) for part in remaining if part.intersect(cover).area
                )
                remaining = [rest for part in remaining for rest in part.subtract(cover)]
        yield from ((-1, part) for part in remaining)


def _read_imagery(layer: Layer, rect: Rect) -> Block:
    """Return the colour bands. Collars and masked cloud are invalid."""
    block, priority = layer.read(rect)
    return select_imagery(
        block if priority is None else block._replace(valid=priority > COLLAR), layer.raster.profile
    )


def _format_key(layer_index: int, chunk: Rect, label: int, part: Rect) -> str:
    return f"{layer_index}_{chunk.name}_{label}+{part.name}"


def _get_chunk_name(key: str) -> str:
    return key.partition("+")[0].partition("_")[2].rpartition("_")[0]


def _get_borders_key(key: str) -> str:
    return f"{key.partition('+')[0]}+borders"
