# mgcv's held-out squared error on the motorcycle data, with a P-spline.
#
#     Rscript mcycle.R "$JAXREG_DATA/real/mcycle.csv" > mcycle.json

suppressMessages(library(mgcv))
crash <- read.csv(commandArgs(trailingOnly = TRUE)[1])
count <- 5
size <- 20
fold <- (seq_len(nrow(crash)) - 1) %% count

held_out_error <- function(method) {
  residuals <- lapply(seq_len(count) - 1, function(k) {
    model <- gam(accel ~ s(times, bs = "ps", k = size), data = crash[fold != k, ], method = method)
    predict(model, crash[fold == k, ]) - crash$accel[fold == k]
  })
  mean(unlist(residuals)^2)
}

cat(sprintf(
  '{"mgcv": "%s", "folds": %d, "size": %d, "GCV.Cp": %.4f, "REML": %.4f}\n',
  packageVersion("mgcv"), count, size, held_out_error("GCV.Cp"), held_out_error("REML")
))
