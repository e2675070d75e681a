# Writes associations.json. Run it in this directory: Rscript make_associations.R
suppressMessages({ library(survival); library(sandwich); library(jsonlite) })
set.seed(0)

# Whole times, so that events, censorings and entries tie. Some patients have two samples.
count <- 150
rows <- data.frame(
  site = rep(c("A", "B", "C"), c(60, 50, 40)),
  patient = sort(c(1:110, sample(110, 40))),
  age = round(rnorm(count, 60, 10)),
  histology = sample(c("clear", "mucinous", "serous"), count, TRUE, c(0.25, 0.25, 0.5))
)
rows$score <- round(rnorm(count, (rows$age - 60) / 20 + (rows$site == "B") / 2), 2)
death <- rexp(count, 0.1 * exp(0.6 * rows$score - (rows$site == "C") / 2))
last_seen <- runif(count, 0, 25)
rows$time <- ceiling(pmin(death, last_seen))
rows$event <- as.integer(death < last_seen)
rows$entry <- floor(runif(count) * pmin(rows$time, 6)) * rbinom(count, 1, 0.6)
rows$case <- rbinom(count, 1, plogis(rows$score))
rows$dose <- round(2 * rows$score + rows$age / 10 + rnorm(count, 0, 3), 2)
rows$age[rows$site == "C" | runif(count) < 0.1] <- NA  # One site lacks it altogether.
rows$histology[sample(count, 12)] <- ""
inputs <- rows

cut_points <- c(-0.305, 0.605)
rows$risk_group <- cut(rows$score, c(-Inf, cut_points, Inf))
rows$age_unknown <- is.na(rows$age)
rows$age[rows$age_unknown] <- mean(rows$age, na.rm = TRUE)
rows$histology <- factor(rows$histology, c("serous", "clear", "mucinous", ""))
control <- coxph.control(eps = 1e-11, iter.max = 100)
times <- c(1, 3, 4.5, 8)
thresholds <- c(0.2, 0.4, 0.6)

# Returns the estimate, its bounds and p for each of `terms`.
summarise_fit <- function(fit, terms, covariance, transform = exp, df = Inf) {
  estimate <- coef(fit)[terms]
  error <- sqrt(diag(covariance))[terms]
  margin <- qt(0.975, df) * error
  bounds <- transform(cbind(estimate, estimate - margin, estimate + margin))
  unname(cbind(bounds, 2 * pt(-abs(estimate / error), df)))
}

compute_statistics <- function(has_sites, has_entry, has_repeats) {
  rows$y <- if (has_entry) with(rows, Surv(entry, time, event)) else with(rows, Surv(time, event))
  rows$z <- rows$score / sigma(lm(if (has_sites) score ~ site else score ~ 1, rows))
  fit_cox <- function(terms) {
    terms <- c(terms, if (has_sites) "strata(site)", if (has_repeats) "cluster(patient)")
    coxph(reformulate(terms, "y"), rows, control = control, x = TRUE)
  }
  summarise_measure <- function(measure, variables, terms) {
    if (measure == "hazard ratio") {
      fit <- fit_cox(variables)
      return(summarise_fit(fit, terms, vcov(fit)))
    }
    variables <- c(variables, if (has_sites) "site")
    is_linear <- measure == "slope"
    fit <- if (is_linear) {
      lm(reformulate(variables, "dose"), rows)
    } else {
      glm(reformulate(variables, "case"), binomial, rows, epsilon = 1e-12)
    }
    covariance <- if (has_repeats) vcovCL(fit, cluster = rows$patient) else vcov(fit)
    if (!is_linear) return(summarise_fit(fit, terms, covariance))
    patient_count <- if (has_repeats) length(unique(rows$patient)) else count
    summarise_fit(fit, terms, covariance, identity, patient_count - fit$rank)
  }
  variables <- c("z", "age", "age_unknown", "histology")
  levels <- c("histologyclear", "histologymucinous")
  measures <- sapply(c("hazard ratio", "odds ratio", "slope"), function(measure) list(
    unadjusted = rbind(
      summarise_measure(measure, "z", "z"),
      summarise_measure(measure, c("age", "age_unknown"), "age"),
      summarise_measure(measure, "histology", levels)
    ),
    adjusted = summarise_measure(measure, variables, c("z", "age", levels))
  ), simplify = FALSE)
  groups_fit <- fit_cox("risk_group")
  statistics <- list(
    has_sites = has_sites, has_entry = has_entry, has_repeats = has_repeats, measures = measures,
    hazard_ratios = summarise_fit(groups_fit, 1:2, vcov(groups_fit))
  )
  if (has_repeats) return(statistics)

  # survdiff() refuses delayed entry. The score test of the exact likelihood is the log-rank test.
  log_rank <- if (has_entry) {
    coxph(y ~ risk_group + strata(site), rows, ties = "exact", iter.max = 0)$score
  } else {
    survdiff(reformulate(c("risk_group", if (has_sites) "strata(site)"), "y"), rows)$chisq
  }
  curve <- summary(survfit(y ~ 1, rows, conf.type = "log-log"), times = times)
  reversed <- with(rows, Surv(entry * has_entry, time, 1 - event))
  risk <- plogis(rows$score)
  c(statistics, list(
    log_rank = log_rank,
    medians = c(quantile(survfit(y ~ risk_group, rows), 0.5)$quantile),
    follow_up = unname(quantile(survfit(reversed ~ 1), c(0.25, 0.5, 0.75))$quantile),
    band = rbind(curve$surv, curve$lower, curve$upper),
    proportional_hazards = unname(
      cox.zph(fit_cox(variables))$table[c("z", "histology", "GLOBAL"), ]
    ),
    # The formula of Vickers et al. (2008), at time 4.5.
    net_benefit = sapply(thresholds, function(threshold) {
      survival <- summary(survfit(y ~ 1, rows[risk >= threshold, ]), times = 4.5)$surv
      mean(risk >= threshold) * (1 - survival - survival * threshold / (1 - threshold))
    })
  ))
}

write_json(list(
  rows = as.list(inputs), cut_points = cut_points, times = times, thresholds = thresholds,
  designs = list(
    ties = compute_statistics(FALSE, FALSE, FALSE),
    strata = compute_statistics(TRUE, FALSE, FALSE),
    strata_and_entry = compute_statistics(TRUE, TRUE, FALSE),
    repeated_samples = compute_statistics(TRUE, TRUE, TRUE)
  )
), "associations.json", digits = I(8), auto_unbox = TRUE, na = "null")
