# Usage: Rscript glmnet_typed.R FOLDER FAMILY STANDARDIZE
# Reads raw doubles from FOLDER. Writes the seconds and the best lambda, on jaxreg's scale.
suppressMessages(library(glmnet))

args <- commandArgs(trailingOnly = TRUE)
read <- function(name) {
  path <- file.path(args[1], name)
  readBin(path, "double", file.size(path) / 8)
}
y <- read("y")
X <- read("X")
if (file.exists(file.path(args[1], "indptr"))) {
  X <- sparseMatrix(i = read("indices"), p = read("indptr"), x = X, index1 = FALSE,
                    dims = c(length(y), length(read("indptr")) - 1))
} else {
  dim(X) <- c(length(y), length(X) / length(y))
}
folds <- read("folds") + 1

seconds <- system.time({
  found <- cv.glmnet(X, y, family = args[2], alpha = 0, foldid = folds,
                     standardize = as.logical(args[3]))
})[["elapsed"]]
# glmnet averages the loss over the training rows, and its Gaussian family also rescales y.
scale <- if (args[2] == "gaussian") sqrt(mean((y - mean(y))^2)) else 1
rows <- length(y) * (1 - 1 / max(folds))
writeBin(unname(c(seconds, found$lambda.min * rows / scale)), file.path(args[1], "answer"))
