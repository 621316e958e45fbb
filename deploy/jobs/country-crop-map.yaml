# A country's crop map for one season, from the default providers.
region: {file: togo.gpkg}
period: {start: 2019-03, months: 12}
maps:
  crop: {task: classification, labels: fields.gpkg, column: crop, classes: {unknown: null}}
output: togo-2019
