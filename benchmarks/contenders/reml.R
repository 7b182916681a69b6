# Usage: Rscript reml.R FOLDER FUNCTION FAMILY FORMULA
# Fits FOLDER/table.csv, once for each value of its column `set`. Writes the median seconds of the
# warm fits of a set, and then the rows' linear predictors.
args <- commandArgs(trailingOnly = TRUE)
package <- if (args[2] == "lmer") "lme4" else "mgcv"
if (!suppressMessages(require(package, character.only = TRUE))) quit(status = 3)

table <- read.csv(file.path(args[1], "table.csv"), stringsAsFactors = TRUE)
formula <- as.formula(args[4])
fit <- switch(args[2],
  lmer = function(rows) lmer(formula, rows),
  gam = function(rows) gam(formula, family = args[3], data = rows, method = "REML"),
  bam = function(rows) bam(formula, family = args[3], data = rows, discrete = TRUE)
)

sets <- split(table, table$set)
seconds <- system.time(models <- lapply(sets, fit))[["elapsed"]]
if (length(sets) == 1) {
  again <- replicate(if (seconds < 1) 5 else 1, system.time(fit(table))[["elapsed"]])
  seconds <- median(again)
}
eta <- unlist(lapply(models, function(model) as.vector(predict(model))))
writeBin(unname(c(seconds, eta)), file.path(args[1], "answer"))
writeLines(format(packageVersion(package)), file.path(args[1], "version"))
