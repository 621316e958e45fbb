# A pre-training set of about the paper's size, 21.5 million series of 24 months, and an encoder trained on it.
region: {bbox: [-180, -56, 180, 75]}
period: {start: 2019-01, months: 24}
sources: {landcover: true}
samples:
  sites: 8600
  zones: ecoregions.gpkg  # Sites are shared equally among the land covers of each zone.
  zone_column: biome
model: {weights: pretrain}
pretrain: {workers: 4}
compute: {gpu: true}
output: az://example-container/pretraining
