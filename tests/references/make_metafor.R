# Writes metafor.json. Run it in this directory: Rscript make_metafor.R
suppressMessages(library(metafor))

cases <- list(
  heterogeneous = list(
    values = c(0.081, -0.012, 0.044, 0.130, 0.020),
    variances = c(0.021, 0.018, 0.035, 0.030, 0.050)^2
  ),
  homogeneous = list(values = c(0.030, 0.034, 0.025), variances = c(0.02, 0.03, 0.025)^2),
  two_cohorts = list(values = c(0.01, 0.09), variances = c(0.015, 0.025)^2),
  logit_auc = list(values = qlogis(c(0.62, 0.81, 0.74, 0.70)), variances = c(0.12, 0.2, 0.3, 0.15)^2)
)

format_numbers <- function(numbers) sprintf("[%s]", paste(sprintf("%.10g", numbers), collapse = ", "))

format_case <- function(case) {
  fit_model <- function(test) {
    rma(case$values, case$variances, method = "REML", test = test, control = list(threshold = 1e-12))
  }
  wald <- fit_model("z")
  is_adjusted <- wald$tau2 > 0 && wald$k >= 3
  fit <- if (is_adjusted) fit_model("knha") else wald
  prediction <- predict(fit_model(if (is_adjusted) "knha" else "t"))
  fields <- c(case, list(
    estimate = c(fit$b, fit$ci.lb, fit$ci.ub),
    prediction_interval = c(prediction$pi.lb, prediction$pi.ub),
    heterogeneity = c(fit$tau2, fit$I2 / 100, fit$QEp),
    weights = weights(fit) / 100
  ))
  sprintf("{%s}", paste0('"', names(fields), '": ', sapply(fields, format_numbers), collapse = ", "))
}

entries <- paste0('"', names(cases), '": ', sapply(cases, format_case), collapse = ",\n")
writeLines(sprintf("{%s}", entries), "metafor.json")
