# Usage: Rscript glmnet_fits.R DATA.csv
# Prints the intercepts and coefficients that test_lambda_table.py converts, one fit to a line.
suppressMessages(library(glmnet))

data <- read.csv(commandArgs(trailingOnly = TRUE))
X <- as.matrix(data[1:3])
variants <- list(
  plain = list(standardize = FALSE),
  weighted = list(standardize = FALSE, weights = data$weight),
  standardized = list(weights = data$weight),
  factors = list(weights = data$weight, penalty.factor = c(0.5, 1, 6)),
  offset = list(weights = data$weight, offset = data$offset),
  origin = list(weights = data$weight, intercept = FALSE)
)
responses <- c(
  gaussian = "linear", "gaussian()" = "linear", binomial = "logistic",
  multinomial = "softmax", poisson = "poisson"
)

for (model in names(responses)) {
  family <- if (model == "gaussian()") gaussian() else model
  for (variant in names(variants)) {
    if (variant %in% c("offset", "origin") && responses[model] != "linear") next
    common <- list(X, data[[responses[model]]], family, alpha = 0, lambda = 0.05, thresh = 1e-22)
    # glmnet 5 deprecates `thresh`, but earlier versions have no other way to set it.
    theta <- coef(suppressWarnings(do.call(glmnet, c(common, variants[[variant]]))))
    theta <- if (is.list(theta)) do.call(rbind, lapply(theta, as.vector)) else theta
    cat(model, variant, sprintf("%.9g", as.vector(theta)), fill = 1000)
  }
}
