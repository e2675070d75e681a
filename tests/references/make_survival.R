# Writes survival.json. Run it in this folder: Rscript make_survival.R
suppressMessages({ library(survival); library(jsonlite) })
set.seed(0)

# Whole times from 0 and a coarse risk, so that events, censorings and risks all tie.
count <- 60
x <- round(cbind(rnorm(count), rbinom(count, 1, 0.4), rnorm(count)), 2)
death <- rexp(count, 0.15 * exp(x %*% c(0.8, -0.7, 0)))
last_seen <- runif(count, 0, 16)
time <- floor(pmin(death, last_seen))
event <- as.integer(death < last_seen)
y <- Surv(time, event)
exact <- coxph.control(eps = 1e-11, iter.max = 100)

fit <- coxph(y ~ x, ties = "efron", control = exact)
risk <- round(drop(x %*% coef(fit)) * 2) / 2
one <- coxph(Surv(time, event) ~ risk, control = exact)
fixed <- coxph(Surv(time, event) ~ risk, init = 1, iter.max = 0)
times <- c(0, 0.5, 1, 3, 4.5, 8, 12)
at <- function(curve) summary(curve, times = times, extend = TRUE)
# brier() moves a censoring to just after its time, so it is asked between the times.
between <- c(0.75, 2.75, 5.75, 9.75)
weights <- rpois(count, 1)
kept <- rep(seq_len(count), weights)

write_json(list(
  x = x, time = time, event = event, risk = risk, times = times, between = between,
  coefficients = coef(fit),
  ridge = lapply(c(20, 2), function(theta) {
    coef(coxph(y ~ ridge(x, theta = theta, scale = FALSE), control = exact))
  }),
  slope = coef(one),
  log_likelihood = fixed$loglik[1],
  martingale = residuals(fixed, "martingale"),
  baseline = at(survfit(fixed, data.frame(risk = 0)))$cumhaz,
  kaplan_meier = at(survfit(y ~ 1))$surv,
  harrell = concordance(y ~ risk, reverse = TRUE)$concordance,
  weights = weights,
  resampled_harrell = concordance(y[kept] ~ risk[kept], reverse = TRUE)$concordance,
  uno = sapply(c(4, 9.5), function(horizon) {
    concordance(y ~ risk, reverse = TRUE, timewt = "n/G2", ymax = horizon)$concordance
  }),
  survival = t(summary(survfit(one, data.frame(risk)), times = between)$surv),
  brier = brier(one, between, efron = TRUE)$brier
), "survival.json", digits = 10)
