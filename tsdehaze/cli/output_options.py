"""The flags that fill `OutputOptions`."""

import click

from tsdehaze.settings.formats import FORMATS
from tsdehaze.settings.output import GRIDS, TILE_FORMATS


def _parse_key_value_pairs(
    ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> dict[str, str]:
    for value in values:
        if "=" not in value:
            raise click.BadParameter(f"{value!r} is not KEY=VALUE, such as COMPRESS=JPEG.")
    return dict(value.split("=", 1) for value in values)


OUTPUT_OPTIONS = [
    click.option(
        "--format",
        "-f",
        type=click.Choice(list(FORMATS), case_sensitive=False),
        metavar="F",
        help=f"One of {', '.join(FORMATS)}.  [default: by the suffix; cog for .tif]",
    ),
    click.option(
        "--co",
        metavar="KEY=VALUE",
        multiple=True,
        callback=_parse_key_value_pairs,
        help="A GeoTIFF creation option, such as COMPRESS=JPEG.  [default: lossless DEFLATE]",
    ),
    click.option("--dst-crs", metavar="CRS", help="Reproject a GeoTIFF or its sheets, as to EPSG:4326."),
    click.option(
        "--res",
        metavar="SIZE",
        help="Pixel size, or WIDTH,HEIGHT, in the units of the output's CRS.  [default: the input's]",
    ),
    click.option("--rgb8", is_flag=True, help="Write 8-bit RGB, or RGBA if the input has invalid pixels."),
    click.option(
        "--sheet-size",
        type=int,
        metavar="PX",
        help="Side length of a sheet of tiles or p3d.  [default: 4096]",
    ),
    click.option(
        "--zoom",
        metavar="MIN-MAX",
        help="Levels to write; for cdb, ortho4xp and xplane, the finest.  [default: the input's resolution]",
    ),
    click.option("--grid", type=click.Choice(GRIDS), help="Grid of xyz, tms or gpkg.  [default: mercator]"),
    click.option(
        "--tile-format",
        type=click.Choice(TILE_FORMATS),
        help="Codec of web tiles (png, jpeg, webp) or flightgear (png, dds).  [default: png]",
    ),
    click.option(
        "--tile-size",
        type=int,
        metavar="PX",
        help="Height of a tile.  [default: 256; xplane 2048; flightgear by the resolution, up to 4096]",
    ),
    click.option(
        "--quality",
        type=int,
        metavar="1-100",
        help="Quality of lossy codecs.  [default: 85; ortho4xp 90; jpeg 95; cdb and jp2 100, lossless]",
    ),
    click.option(
        "--background",
        metavar="COLOUR|RASTER",
        help="Fill for partly covered tiles.  [default: transparency, or else grey for up to a quarter]",
    ),
    click.option(
        "--provider", metavar="CODE", help="Provider in the names of ortho4xp textures.  [default: BI]"
    ),
    click.option(
        "--selectors",
        metavar="S00N_T0NN",
        help="Yearly, monthly (S003) or quarterly (S004) imagery of a cdb.  [default: S001_T001]",
    ),
    click.option("--base-url", metavar="URL", help="Where an xyz directory is served, for its TileJSON."),
    click.option("--attribution", metavar="TEXT", help="Credit in the metadata of xyz or mbtiles."),
    click.option(
        "--merge", is_flag=True, help="Paint over the tiles of an existing store, as cdb always does."
    ),
    click.option("--overwrite", is_flag=True, help="Replace an existing output."),
]
