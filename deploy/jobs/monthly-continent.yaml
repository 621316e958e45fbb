# A continent's crop types over the last twelve months, for a monthly schedule. Each run reads one new month.
region: {file: region.gpkg}
period: {last: 12}
mask: {landcover: true, classes: [crops]}
maps:
  crop: {task: classification, labels: fields.gpkg, column: crop, date_column: surveyed}
cube: {keep: period}
inference: {mode: fast}
output: az://example-container/crops
