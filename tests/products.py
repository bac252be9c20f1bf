"""Builders of provider deliveries, to each provider's specification, from (band, row, column) RGB reflectance."""

import math

import numpy as np
from affine import Affine

from tests.rasters import make_clear_image, write_raster

GRID = {"crs": "EPSG:32633", "transform": Affine(10, 0, 499_980, 0, -10, 5_500_020)}
SUN_ELEVATION = 30  # its sine is 0.5
# On this date the Earth is 1 AU from the Sun.
DATE, RADIANCE_PER_IRRADIANCE = "2023-04-05", 0.5 / math.pi
_JP2 = {"driver": "JP2OpenJPEG", "REVERSIBLE": "YES", "QUALITY": 100}


def make_reflectance(size=96, seed=0):
    """Clear vegetated land with a median reflectance of about 0.06."""
    return (make_clear_image(size, seed=seed) / 255) ** 1.3 * 0.25 + 0.002


def _to_counts(values):
    return np.round(values).astype(np.uint16)


def _write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def _scale_grid(grid, factor):
    return grid | {"transform": grid["transform"] @ Affine.scale(factor)}


def write_sentinel2(directory, reflectance, cloud=None, *, level="2A", offset=1000, day=5, grid=GRID):
    """Return the .SAFE directory."""
    root = (
        directory
        / f"S2A_MSIL{level}_202304{day:02}T100031_N0{509 if offset else 301}_R122_T33UWQ_20230405T1.SAFE"
    )
    granule, is_l2a = f"GRANULE/L{level}_T33UWQ_A040000", level == "2A"
    stem = f"{granule}/IMG_DATA/{'R10m/' * is_l2a}T33UWQ_20230405T100031"
    names = [f"{stem}_{band}{'_10m' * is_l2a}" for band in ("B04", "B03", "B02")]
    for name, plane in zip(names, reflectance, strict=True):
        counts = np.where(np.isnan(plane), 0, plane * 10_000 + offset)
        write_raster(root / f"{name}.jp2", _to_counts(counts)[None], **_JP2, **grid)
    if cloud is not None and is_l2a:
        names.append(f"{granule}/IMG_DATA/R20m/T33UWQ_20230405T100031_SCL_20m")
        classes = np.where(cloud[None, ::2, ::2], 9, 4).astype(np.uint8)
        write_raster(root / f"{names[-1]}.jp2", classes, **_JP2, **_scale_grid(grid, 2))
    elif cloud is not None:
        planes = cloud[None, ::6, ::6] * np.uint8([1, 0, 0])[:, None, None]
        write_raster(root / granule / "QI_DATA/MSK_CLASSI_B00.jp2", planes, **_JP2, **_scale_grid(grid, 6))
    key, quantification = ("BOA", "BOA_QUANTIFICATION_VALUE") if is_l2a else ("RADIO", "QUANTIFICATION_VALUE")
    offsets = "".join(
        f'<{key}_ADD_OFFSET band_id="{index}">{-offset}</{key}_ADD_OFFSET>' for index in range(13)
    )
    files = "".join(f"<IMAGE_FILE>{name}</IMAGE_FILE>" for name in sorted(names))
    _write_text(
        root / f"MTD_MSIL{level}.xml",
        f'<?xml version="1.0" encoding="UTF-8"?><n1:User_Product xmlns:n1="urn:psd"><n1:General_Info>{files}'
        f"<{quantification}>10000</{quantification}>{offsets if offset else ''}</n1:General_Info></n1:User_Product>",
    )
    return root


def write_landsat(directory, reflectance, cloud=None, *, spacecraft=8, level=2):
    """Return the directory of a Collection 2 product."""
    is_oli = spacecraft >= 8
    name = (
        f"L{'C' if is_oli else 'T'}0{spacecraft}_L{level}{'SP' if level == 2 else 'TP'}_190026_20230405_02_T1"
    )
    root, fields = directory / name, {}
    scale, offset = (2.75e-5, -0.2) if level == 2 else (2e-5, -0.1) if is_oli else (1e-3, -0.004)
    numbers, illumination = (4, 3, 2) if is_oli else (3, 2, 1), 1 if level == 2 else 0.5
    for number, plane in zip(numbers, reflectance, strict=True):
        fields[f"FILE_NAME_BAND_{number}"] = f'"{name}_{"SR_" * (level == 2)}B{number}.TIF"'
        counts = _to_counts(np.where(np.isnan(plane), 0, (plane * illumination - offset) / scale))
        counts = counts.clip(0, 255).astype(np.uint8) if scale == 1e-3 else counts
        write_raster(root / fields[f"FILE_NAME_BAND_{number}"].strip('"'), counts[None], **GRID)
    if cloud is not None:
        write_raster(root / f"{name}_QA_PIXEL.TIF", _to_counts(np.where(cloud, 22280, 21824))[None], **GRID)
    fields |= {
        "FILE_NAME_QUALITY_L1_PIXEL": f'"{name}_QA_PIXEL.TIF"',
        "COLLECTION_NUMBER": "02",
        "SPACECRAFT_ID": f'"LANDSAT_{spacecraft}"',
        "SENSOR_ID": '"OLI_TIRS"' if is_oli else '"TM"',
        "SUN_ELEVATION": SUN_ELEVATION,
        "GROUP": "LEVEL2_SURFACE_REFLECTANCE_PARAMETERS" if level == 2 else "LEVEL1_RADIOMETRIC_RESCALING",
        **{f"REFLECTANCE_MULT_BAND_{number}": scale for number in numbers},
        **{f"REFLECTANCE_ADD_BAND_{number}": offset for number in numbers},
    }
    _write_text(root / f"{name}_MTL.txt", "".join(f"  {key} = {value}\n" for key, value in fields.items()))
    return root


def write_planet(directory, reflectance, cloud=None, *, is_radiance=False):
    """Return the directory of one four-band scene."""
    root, scene = directory / "PSScene", "20230405_091500_12_2475_3B"
    coefficients = [1.9e-5, 2e-5, 2.3e-5, 3.4e-5] if is_radiance else [1e-4] * 4
    planes = np.nan_to_num(np.concatenate([reflectance[::-1], reflectance[1:2] * 2]))
    counts = _to_counts(planes / np.reshape(coefficients, (4, 1, 1)))
    write_raster(
        root / f"{scene}_AnalyticMS{'' if is_radiance else '_SR'}_clip.tif", counts, nodata=0, **GRID
    )
    mask = np.zeros((8, *counts.shape[1:]), np.uint8)
    mask[5] = 0 if cloud is None else cloud
    write_raster(root / f"{scene}_udm2_clip.tif", mask, **GRID)
    bands = "".join(
        f"<ps:bandSpecificMetadata><ps:bandNumber>{number}</ps:bandNumber>"
        f"<ps:reflectanceCoefficient>{value}</ps:reflectanceCoefficient></ps:bandSpecificMetadata>"
        for number, value in enumerate([1.9e-5, 2e-5, 2.3e-5, 3.4e-5], 1)
    )
    _write_text(
        root / f"{scene}_AnalyticMS_metadata_clip.xml",
        f'<ps:EarthObservation xmlns:ps="urn:ps">{bands}</ps:EarthObservation>',
    )
    return root


def _write_row_tiles(paths, counts):
    """Write the upper and the lower half of `counts`, and return the height of each."""
    height = counts.shape[1] // 2
    for index, path in enumerate(paths):
        transform = GRID["transform"] @ Affine.translation(0, index * height)
        write_raster(
            path, counts[:, index * height : (index + 1) * height], crs=GRID["crs"], transform=transform
        )
    return height


def write_dimap(directory, reflectance, *, processing="BASIC"):
    """Return the volume directory of a Pleiades product in two tiles, with the rasters that accompany one."""
    volume, name = directory / "PHR_ORDER", "PHR1A_MS_202304051000000_ORT_1"
    root, band_ids = volume / "IMG_PHR1A_MS_001", ("B2", "B1", "B0", "B3")
    gains, irradiances = (10.6, 9.4, 9.1, 15.5), (1594, 1830, 1915, 1060)
    planes = np.nan_to_num(np.concatenate([reflectance, reflectance[1:2] * 2]))
    factors = (
        np.multiply(gains, irradiances) * RADIANCE_PER_IRRADIANCE if processing == "BASIC" else [1e4] * 4
    )
    counts = _to_counts(planes * np.reshape(factors, (4, 1, 1)))
    if processing == "DISPLAY":
        counts = (counts // 10).astype(np.uint8)
    height = _write_row_tiles([root / f"IMG_{name}_R{row}C1.TIF" for row in (1, 2)], counts)
    for path in (root / f"PREVIEW_{name}.JPG", volume / "LIBRARY/LOGO.JPG"):
        write_raster(path, make_clear_image(16), driver="JPEG")
    measurements = "".join(
        f"<Band_Radiance><BAND_ID>{band}</BAND_ID><GAIN>{gain}</GAIN><BIAS>0</BIAS></Band_Radiance>"
        f"<Band_Reflectance><BAND_ID>{band}</BAND_ID><GAIN>10000</GAIN><BIAS>0</BIAS></Band_Reflectance>"
        f"<Band_Solar_Irradiance><BAND_ID>{band}</BAND_ID><VALUE>{irradiance}</VALUE></Band_Solar_Irradiance>"
        for band, gain, irradiance in sorted(zip(band_ids, gains, irradiances, strict=True))
    )
    files = "".join(
        f'<Data_File tile_R="{row}" tile_C="1"><DATA_FILE_PATH href="IMG_{name}_R{row}C1.TIF"/></Data_File>'
        for row in (1, 2)
    )
    transform, width = GRID["transform"], counts.shape[2]
    _write_text(
        root / f"DIM_{name}.XML",
        f"""<?xml version="1.0" encoding="UTF-8"?>
<Dimap_Document>
<Metadata_Identification><METADATA_FORMAT version="2.15">DIMAP</METADATA_FORMAT></Metadata_Identification>
<Coordinate_Reference_System><Projected_CRS>
<PROJECTED_CRS_CODE>urn:ogc:def:crs:EPSG::32633</PROJECTED_CRS_CODE>
</Projected_CRS></Coordinate_Reference_System>
<Geoposition><Geoposition_Insert><ULXMAP>{transform.c}</ULXMAP><ULYMAP>{transform.f}</ULYMAP>
<XDIM>10</XDIM><YDIM>10</YDIM></Geoposition_Insert></Geoposition>
<Processing_Information><Product_Settings><Radiometric_Settings>
<RADIOMETRIC_PROCESSING>{processing}</RADIOMETRIC_PROCESSING>
</Radiometric_Settings></Product_Settings></Processing_Information>
<Raster_Data><Data_Access><DATA_FILE_ORGANISATION>BAND_COMPOSITE</DATA_FILE_ORGANISATION>
<DATA_FILE_TILES>true</DATA_FILE_TILES><Data_Files>{files}</Data_Files></Data_Access>
<Raster_Dimensions><NROWS>{2 * height}</NROWS><NCOLS>{width}</NCOLS><NBANDS>4</NBANDS>
<Tile_Set><NTILES>2</NTILES><Regular_Tiling><NTILES_SIZE nrows="{height}" ncols="{width}"/>
<NTILES_COUNT ntiles_R="2" ntiles_C="1"/><OVERLAP_ROW>0</OVERLAP_ROW><OVERLAP_COL>0</OVERLAP_COL>
</Regular_Tiling></Tile_Set></Raster_Dimensions>
<Raster_Encoding><NBITS>{counts.itemsize * 8}</NBITS></Raster_Encoding>
<Raster_Display><Band_Display_Order><RED_CHANNEL>B2</RED_CHANNEL><GREEN_CHANNEL>B1</GREEN_CHANNEL>
<BLUE_CHANNEL>B0</BLUE_CHANNEL><ALPHA_CHANNEL>B3</ALPHA_CHANNEL></Band_Display_Order></Raster_Display>
</Raster_Data>
<Radiometric_Data><Radiometric_Calibration><Instrument_Calibration>
<Band_Measurement_List>{measurements}</Band_Measurement_List>
</Instrument_Calibration></Radiometric_Calibration></Radiometric_Data>
<Geometric_Data><Use_Area><Located_Geometric_Values><Solar_Incidences>
<SUN_ELEVATION>{SUN_ELEVATION}</SUN_ELEVATION>
</Solar_Incidences></Located_Geometric_Values></Use_Area></Geometric_Data>
<Dataset_Sources><Source_Identification><Strip_Source><MISSION>PHR</MISSION><MISSION_INDEX>1A</MISSION_INDEX>
<IMAGING_DATE>{DATE}</IMAGING_DATE></Strip_Source></Source_Identification></Dataset_Sources>
</Dimap_Document>""",
    )
    return volume


def write_maxar(directory, reflectance, *, enhancement="Off"):
    """Return the directory of a four-band WorldView-2 product in two tiles."""
    root, name = directory / "012345678010_01_P001_MUL", "23APR05100000-M2AS{}-012345678010_01_P001"
    bands = {"B": (0.0178, 0.0543, 2007.27), "G": (0.0136, 0.063, 1829.62), "R": (0.0185, 0.0574, 1538.85)}
    bands["N"] = (0.0205, 0.0989, 1053.21)
    planes = np.nan_to_num(np.concatenate([reflectance[::-1], reflectance[1:2] * 2]))
    factors = [
        irradiance * RADIANCE_PER_IRRADIANCE * width / gain for gain, width, irradiance in bands.values()
    ]
    counts = _to_counts(planes * (np.reshape(factors, (4, 1, 1)) if enhancement == "Off" else 1e4))
    tile_names = [f"{name.format(f'_R{row}C1')}.TIF" for row in (1, 2)]
    height, width = _write_row_tiles([root / tile for tile in tile_names], counts), counts.shape[2]
    write_raster(root / f"{name.format('')}-BROWSE.JPG", make_clear_image(16), driver="JPEG")

    def format_group(group, **fields):
        lines = "".join(f"\t{key} = {value};\n" for key, value in fields.items())
        return f"BEGIN_GROUP = {group}\n{lines}END_GROUP = {group}\n"

    left, top = GRID["transform"] @ (0.5, 0.5)
    _write_text(
        root / f"{name.format('')}.IMD",
        f'version = "28.3";\nbandId = "MS1";\nnumRows = {2 * height};\nnumColumns = {width};\n'
        f'radiometricEnhancement = "{enhancement}";\nbitsPerPixel = 16;\n'
        + "".join(
            format_group(f"BAND_{band}", absCalFactor=f"{gain:e}", effectiveBandwidth=f"{bandwidth:e}")
            for band, (gain, bandwidth, _) in bands.items()
        )
        + format_group(
            "IMAGE_1", satId='"WV02"', firstLineTime=f"{DATE}T10:00:00.0Z", meanSunEl=SUN_ELEVATION
        )
        + format_group("MAP_PROJECTED_PRODUCT", ULX=left, ULY=top, colSpacing=10, rowSpacing=10)
        + "END;\n",
    )
    tiles = "".join(
        format_group(
            f"TILE_{index + 1}",
            filename=f'"{tile}"',
            ULColOffset=0,
            ULRowOffset=index * height,
            LRColOffset=width - 1,
            LRRowOffset=(index + 1) * height - 1,
        )
        for index, tile in enumerate(tile_names)
    )
    _write_text(root / f"{name.format('')}.TIL", f'bandId = "MS1";\nnumTiles = 2;\n{tiles}END;\n')
    return root
