# A crop map for cluster.yaml, from Sentinel-2 in that cluster's own cloud region. Earth Search has no calibrated radar.
region: {file: region.gpkg}
period: {start: 2024-03, months: 12}
sources:
  s2: {provider: earth-search, collection: sentinel-2-c1-l2a}
  s1: null
  dem: {provider: earth-search}
maps:
  crop: {task: classification, labels: fields.gpkg, column: crop}
output: s3://example-bucket/crops
