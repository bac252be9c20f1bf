<?xml version="1.0" encoding="utf-8"?>
<Version xmlns="http://www.opengis.net/cdb/1.0/Version">
  <Comment>Created by tsdehaze</Comment>
  <Specification version="1.0" authority="OGC" />
</Version>
