# Usage: Rscript glmnet_path.R FOLDER FAMILY CORES
# Reads raw doubles from FOLDER. Writes the seconds, the best lambda and the probes' coefficients.
suppressMessages(library(glmnet))

args <- commandArgs(trailingOnly = TRUE)
family <- args[2]
read <- function(name) {
  path <- file.path(args[1], name)
  readBin(path, "double", file.size(path) / 8)
}
y <- read("y")
X <- read("X")
dim(X) <- c(length(y), length(X) / length(y))
folds <- read("folds")
lams <- rev(read("lams"))
probes <- length(lams) - read("probes")

fit_path <- function(X, y) {
  # glmnet averages the loss over rows, and its Gaussian family also rescales y.
  scale <- if (family == "gaussian") sqrt(mean((y - mean(y))^2)) else 1
  fit <- glmnet(X, y, family = family, alpha = 0, lambda = lams * scale / length(y),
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

seconds <- system.time({
  results <- parallel::mclapply(
    c(NA, unique(folds)),
    function(fold) if (is.na(fold)) probe_coefficients() else held_out_loss(fold),
    mc.cores = as.integer(args[3]), mc.preschedule = FALSE
  )
  for (result in results) if (inherits(result, "try-error")) stop(result)
  best <- lams[which.min(Reduce(`+`, results[-1]))]
})[["elapsed"]]
writeBin(unname(c(seconds, best, results[[1]])), file.path(args[1], "answer"))
