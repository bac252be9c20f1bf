<?xml version="1.0" encoding="utf-8"?>
<TileMap version="1.0.0">
  <Title>tms</Title>
  <Abstract />
  <SRS>EPSG:3857</SRS>
  <BoundingBox minx="1669802.3861763335" miny="6386297.550028882" maxx="1669833.2301966518" maxy="6386316.108779976" />
  <Origin x="-20037508.342789244" y="-20037508.342789244" />
  <TileFormat width="256" height="256" mime-type="image/png" extension="png" />
  <TileSets profile="global-mercator">
    <TileSet href="" units-per-pixel="2.388657133911758" order="16" />
    <TileSet href="" units-per-pixel="1.194328566955879" order="17" />
  </TileSets>
</TileMap>
