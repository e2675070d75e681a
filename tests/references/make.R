# Writes mixomics.json and sna.json. Run it in this folder: Rscript make.R
suppressMessages({ library(mixOmics); library(sna); library(jsonlite) })
set.seed(0)

labels <- rep(0:2, c(14, 9, 7))
draw <- function(classes, width) {
  rows <- matrix(rnorm(length(classes) * width), ncol = width) + outer(classes, 1:width %% 3, "==")
  dimnames(rows) <- list(seq_along(classes), paste0("f", width, "_", 1:width))
  round(rows, 3)
}
widths <- c(a = 12, b = 8, c = 35)
train <- lapply(widths, draw, classes = labels)
new <- lapply(widths, draw, classes = c(0, 1, 2, 1))
predicted <- function(fit, link, ...) {
  design <- matrix(link, 3, 3)
  diag(design) <- 0
  model <- fit(train, factor(labels), ncomp = 3, design = design, tol = 1e-12, ...)
  # As plain block PLS, since its count of votes fails under today's dplyr.
  class(model) <- setdiff(sub("plsda", "pls", class(model)), c("DA", "sgccda"))
  model$X <- c(model$X, list(Y = model$ind.mat))
  model$Y <- model$ind.mat
  model$indY <- 4
  # In this release WeightedPredict is the heaviest view's alone, so the mean is taken here.
  by_view <- lapply(predict(model, new)$predict, function(own) own[, , 3])
  Reduce(`+`, Map(`*`, by_view, model$weights / sum(model$weights)))
}
write_json(list(
  labels = labels, train = train, new = new,
  plsda = predicted(block.plsda, 1),
  splsda = predicted(block.splsda, 0.1, keepX = lapply(widths, function(width) rep(5, 3)))
), "mixomics.json", digits = 8)

edges <- rgraph(20, tprob = 0.25, mode = "graph")
stopifnot(is.connected(edges))
weights <- edges * round(as.matrix(dist(runif(20))) * 0.9 + 0.1, 3)
write_json(list(
  weights = weights,
  graph = graphcent(edges, gmode = "graph"),
  information = infocent(weights, gmode = "graph"),
  power = bonpow(weights, exponent = 0.5 / max(eigen(weights)$values)),
  prestige = prestige(weights),
  stress = stresscent(edges, gmode = "graph")
), "sna.json", digits = 8)
