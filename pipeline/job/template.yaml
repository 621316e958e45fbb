# A prestomap job. Check it with `prestomap plan`, then make it with `prestomap run`.
# Only region, period and output are required. Relative paths start at this file.

region:
  bbox: [4.0584, 50.7430, 4.0677, 50.7489]  # west, south, east, north, in degrees
  # file: district.gpkg                     # or the polygons of any vector file

period:
  start: 2018-11  # the first calendar month
  months: 12      # 1 to 24
  # last: 12      # or, in place of both, the last complete months

# A source that is left out comes from its default provider, and null does without it.
# sources:
#   s2: {catalog: catalog/catalog.json, collection: sentinel-2-l2a}  # a STAC API or a static catalogue
#   s1: planetary-computer
#   weather: null
#   dem: {provider: planetary-computer, collection: nasadem}
#   landcover: planetary-computer  # off unless it is asked for

# model:
#   weights: presto  # the published weights, a path, or `pretrain` to train your own

# Any number of maps, all from one pass of the encoder. Without maps or embeddings, a run ends with the cube.
# maps:
#   crop:
#     task: classification
#     labels: fields.gpkg  # points or polygons: a vector file, or a CSV with lon and lat; or a list
#     test: checked.gpkg  # held-out labels, scored at every fit
#     column: crop
#     classes: {wheat: cereal, barley: cereal, unknown: null}  # rename, merge or ignore
#     priors: {cereal: 0.5}  # shares of the land, if the labels' own are not representative
#   yield:
#     task: regression
#     labels: points.csv
#     column: tonnes_per_ha

# label_period: {start: 2018-11, months: 12}  # when undated labels were true, if not in the period

# mask: {landcover: true, classes: [crops]}  # map only there; or {raster: cropland.tif}, or {file: district.gpkg}

# cube:
#   keep: period  # only the job's months; false keeps no cube

# embeddings: true  # also store each pixel's 128 features

# grid:
#   resolution: 30  # metres: 10, 20, 30 or 60
#   tile: 512       # pixels; a worker's memory grows with its square

# inference:
#   mode: fast       # for large regions: many times cheaper, and audited to agree on 99%
#   precision: auto  # bfloat16 where the hardware is fast at it; or float32

# compute:
#   address: auto  # a Ray cluster to join; without it, prestomap starts its own
#   workers: 8     # the most tiles at a time; without it, every CPU is used

output: out
