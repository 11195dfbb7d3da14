# Prints r_kmeans.csv: the results of R's kmeans() on the tables that scikit-learn ships.
#
#   data=$(python -c 'import sklearn.datasets.data as data; print(*data.__path__)')
#   Rscript r_kmeans.R "$data" > r_kmeans.csv
#
# Rows and labels count from 0. `start` lists the rows that are the first centres, and `labels` has
# one digit for each row.

folder <- commandArgs(trailingOnly = TRUE)[1]

read_features <- function(file, skip = 1) {
  table <- read.csv(file.path(folder, file), header = FALSE, skip = skip)
  as.matrix(table[-ncol(table)]) # the last column is the class
}

tables <- list(
  iris = read_features("iris.csv"),
  wine = read_features("wine_data.csv"),
  breast_cancer = read_features("breast_cancer.csv"),
  digits = read_features("digits.csv.gz", skip = 0)
)

# Rounding decides a tie, so no row may be equally near to two of the first centres.
draw_start <- function(rows, k) {
  repeat {
    start <- sample(nrow(rows), k)
    squares <- sapply(start, function(i) colSums((t(rows) - rows[i, ])^2))
    if (all(apply(squares, 1, function(row) diff(sort(row)[1:2])) > 1e-9)) return(start)
  }
}

set.seed(1)
cat("# ", R.version.string, "\ntable,algorithm,start,wcss,labels\n", sep = "")
for (name in names(tables)) {
  for (k in c(3, 6, 10)) {
    rows <- tables[[name]]
    start <- draw_start(rows, k)
    for (algorithm in c("Lloyd", "MacQueen", "Hartigan-Wong")) {
      fit <- kmeans(rows, rows[start, ], iter.max = 1000, algorithm = algorithm)
      stopifnot(fit$iter < 1000, fit$size > 0)
      cat(sprintf(
        "%s,%s,%s,%.17g,%s\n", name, algorithm, paste(start - 1, collapse = " "),
        fit$tot.withinss, paste(fit$cluster - 1, collapse = "")
      ))
    }
  }
}
