# docker build --tag tsdehaze . && docker run --rm --volume "$PWD:/data" tsdehaze batch archive --out clean
FROM python:3.14-slim

# A comma-separated list of: cloud, dask, gpu, vector.
ARG EXTRAS=cloud,vector
# rasterio's wheel links to libexpat, which the slim image omits.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libexpat1 \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,target=/source,rw pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

# Any --user can write here.
ENV HOME=/tmp
USER 1000:1000
WORKDIR /data
ENTRYPOINT ["tsdehaze"]
CMD ["--help"]
