<?xml version="1.0" encoding="utf-8"?>
<CGLBuilder>
  <CGL type="SecondaryAerialImage" input="Tiles" directory="aerial_images" />
</CGLBuilder>
