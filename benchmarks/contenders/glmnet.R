# Usage: Rscript glmnet.R FOLDER FAMILY CORES STANDARDIZE
# Reads raw doubles from FOLDER. Writes the seconds, the best lambda on jaxreg's scale and, if it
# was given a grid, the probes' coefficients.
if (!suppressMessages(require(glmnet))) quit(status = 3)

args <- commandArgs(trailingOnly = TRUE)
family <- args[2]
path <- function(name) file.path(args[1], name)
read <- function(name) {
  if (file.exists(path(name))) readBin(path(name), "double", file.size(path(name)) / 8)
}
y <- read("y")
X <- read("X")
if (file.exists(path("indptr"))) {
  X <- sparseMatrix(i = read("indices"), p = read("indptr"), x = X, index1 = FALSE,
                    dims = c(length(y), length(read("indptr")) - 1))
} else {
  dim(X) <- c(length(y), length(X) / length(y))
}
folds <- read("folds")
lams <- rev(read("lams"))
probes <- length(lams) - read("probes")

# glmnet averages the loss over rows, and its Gaussian family also rescales y.
spread <- function(y) if (family == "gaussian") sqrt(mean((y - mean(y))^2)) else 1

own_grid <- function() {
  found <- cv.glmnet(X, y, family = family, alpha = 0, foldid = folds + 1,
                     standardize = as.logical(args[4]))
  found$lambda.min * length(y) * (1 - 1 / max(folds + 1)) / spread(y)
}

fit_path <- function(X, y) {
  fit <- glmnet(X, y, family = family, alpha = 0, lambda = lams * spread(y) / length(y),
                standardize = FALSE, maxit = 1e7,
                type.gaussian = if (nrow(X) > ncol(X)) "covariance" else "naive")
  if (length(fit$lambda) < length(lams)) stop("glmnet stopped before the end of the path")
  fit
}

held_out_loss <- function(fold) {
  test <- folds == fold
  eta <- predict(fit_path(X[!test, ], y[!test]), X[test, ])
  y <- y[test]
  switch(family,
    gaussian = colSums((eta - y)^2),
    binomial = colSums(-plogis(-eta, log.p = TRUE) - y * eta),
    poisson = colSums(exp(eta) - y * eta),
    multinomial = apply(eta, 3, function(e) sum(log(rowSums(exp(e))) - e[cbind(seq_along(y), y + 1)]))
  )
}

probe_coefficients <- function() {
  beta <- fit_path(X, y)$beta
  unlist(lapply(if (is.list(beta)) beta else list(beta), function(b) as.vector(b[, probes])))
}

given_grid <- function() {
  results <- parallel::mclapply(
    c(NA, unique(folds)),
    function(fold) if (is.na(fold)) probe_coefficients() else held_out_loss(fold),
    mc.cores = as.integer(args[3]), mc.preschedule = FALSE
  )
  for (result in results) if (inherits(result, "try-error")) stop(result)
  c(lams[which.min(Reduce(`+`, results[-1]))], results[[1]])
}

seconds <- system.time(found <- if (is.null(lams)) own_grid() else given_grid())[["elapsed"]]
writeBin(unname(c(seconds, found)), path("answer"))
writeLines(format(packageVersion("glmnet")), path("version"))
