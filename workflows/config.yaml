# The datasets that the Snakefile clusters. Relative paths start from the folder that Snakemake runs
# in. Under convert, sweep, fit and label go that command's long options, without the dashes.

results: results

# For every dataset, unless it says otherwise.
defaults:
  k: "2:10"                 # quoted: YAML reads a bare 2:10 as the number 130
  sweep: { scale: standardize }
  fit: { scale: standardize, n-init: 3 }

datasets:
  stations:
    input: ../configs/example/stations.csv
    convert: { id-column: station }
    label: { distances: true }

  climate:
    input: ../configs/example/stations.csv
    convert: { id-column: station, columns: [temperature_c, rain_mm] }
    k: [3, 4, 5, 6]
