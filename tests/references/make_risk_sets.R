# Writes risk_sets.json. Run it in this directory: Rscript make_risk_sets.R
suppressMessages({ library(survival); library(riskRegression); library(jsonlite) })
set.seed(1)

# Three sites that differ in hazard, censoring and mean risk. Entries, times and risks all tie.
count <- 150
site <- rep(1:3, c(70, 50, 30))
x <- round(cbind(rnorm(count, site / 2), rbinom(count, 1, 0.4)), 2)
death <- rexp(count, c(0.08, 0.03, 0.05)[site] * exp(x %*% c(0.8, -0.7)))
last_seen <- runif(count, 0, c(25, 40, 30)[site])
time <- ceiling(pmin(death, last_seen))
event <- as.integer(death < last_seen)
delayed_entry <- floor(runif(count) * time) * rbinom(count, 1, 0.6)
risk <- round(drop(x %*% c(0.8, -0.7)) * 2) / 2
horizons <- c(4, 9.5)
survival <- exp(-outer(exp(risk), 0.05 * horizons))
weights <- rpois(count, 1)
exact <- coxph.control(eps = 1e-11, iter.max = 100)

summarise_design <- function(entry, stratum) {
  y <- Surv(entry, time, event)
  fit <- coxph(y ~ x + strata(stratum), control = exact)
  fixed <- coxph(y ~ risk + strata(stratum), init = 1, iter.max = 0)
  pooled <- coxph(y ~ risk, init = 1, iter.max = 0)
  kept <- rep(seq_len(count), weights)
  read_curve <- function(curve) summary(curve, times = horizons, extend = TRUE)

  # Inverse probabilities of observation, from the steps of each stratum's Kaplan-Meier curve.
  event_weights <- numeric(count)
  horizon_weights <- matrix(0, count, length(horizons))
  for (rows in split(seq_len(count), stratum)) {
    curve <- survfit(y[rows] ~ 1)
    steps <- -diff(c(1, curve$surv)) / pmax(curve$n.event, 1)
    event_weights[rows] <- length(rows) * event[rows] * steps[match(time[rows], curve$time)]
    for (index in seq_along(horizons)) {
      is_control <- entry[rows] <= horizons[index] & time[rows] > horizons[index]
      horizon_weights[rows, index] <- event_weights[rows] * (time[rows] <= horizons[index]) +
        is_control * length(rows) * read_curve(curve)$surv[index] / sum(is_control)
    }
  }
  # survival has no Uno's C with delayed entry, so its counts for each event are weighted here.
  ranks <- do.call(rbind, lapply(split(seq_len(count), stratum), function(rows) {
    counts <- concordance(y[rows] ~ risk[rows], reverse = TRUE, ranks = TRUE)$ranks
    is_event <- event[rows] == 1
    counts$weight <- event_weights[rows][is_event][match(counts$time, time[rows][is_event])]^2
    counts$partners <- counts$timewt - sapply(counts$time, function(t) sum(time[rows][is_event] == t))
    counts
  }))
  early <- ranks[ranks$time <= horizons[2], ]

  list(
    coefficients = coef(fit),
    information = solve(vcov(fit)),
    score_residuals = unname(residuals(fit, "score")),
    ridge = coef(coxph(y ~ ridge(x, theta = 5, scale = FALSE) + strata(stratum), control = exact)),
    slope = coef(coxph(y ~ risk + strata(stratum), control = exact)),
    log_likelihood = fixed$loglik[1],
    martingale = residuals(fixed, "martingale"),
    baseline = read_curve(survfit(pooled, data.frame(risk = 0)))$cumhaz,
    kaplan_meier = read_curve(survfit(y ~ 1))$surv,
    harrell = concordance(y ~ risk + strata(stratum), reverse = TRUE)$concordance,
    resampled_harrell =
      concordance(y[kept] ~ risk[kept] + strata(stratum[kept]), reverse = TRUE)$concordance,
    uno = with(early, 0.5 + sum(weight * rank * timewt) / sum(weight * partners) / 2),
    horizon_weights = horizon_weights,
    # The AUC is a weighted concordance of the status at the horizon.
    auc = sapply(seq_along(horizons), function(index) {
      has_status <- horizon_weights[, index] > 0
      is_case <- as.numeric(time <= horizons[index])[has_status]
      concordance(
        is_case ~ risk[has_status] + strata(stratum[has_status]),
        weights = horizon_weights[has_status, index]
      )$concordance
    })
  )
}

# riskRegression has no delayed entry. Its censoring model may be stratified.
score_horizons <- function(rows, formula) {
  data <- data.frame(time, event, site = factor(site))[rows, ]
  scores <- Score(
    list(model = 1 - survival[rows, ]), formula, data, times = horizons, se.fit = FALSE,
    cens.model = "km", summary = "IPA"
  )
  brier <- scores$Brier$score
  list(
    auc = scores$AUC$score$AUC,
    brier = brier[model == "model"]$Brier,
    null_brier = brier[model != "model"]$Brier,
    scaled_brier = brier[model == "model"]$IPA
  )
}

no_entry <- numeric(count)
one_stratum <- rep(1, count)
write_json(list(
  inputs = list(
    x = x, time = time, event = event, entry = delayed_entry, site = site, risk = risk,
    horizons = horizons, survival = survival, weights = weights
  ),
  plain = summarise_design(no_entry, one_stratum),
  strata = summarise_design(no_entry, site),
  entry = summarise_design(delayed_entry, one_stratum),
  both = summarise_design(delayed_entry, site),
  uno_by_stratum = concordance(
    Surv(time, event) ~ risk + strata(site), reverse = TRUE, timewt = "n/G2", ymax = horizons[2]
  )$concordance,
  pooled_scores = score_horizons(seq_len(count), Hist(time, event) ~ 1),
  site_scores = lapply(unname(split(seq_len(count), site)), score_horizons, Hist(time, event) ~ 1)
), "risk_sets.json", digits = 10)
