"""Transforms of raw values to a scale on which their distribution is roughly symmetric."""

import math

import torch
from torch import Tensor, nn

BETA_MARGIN = 1e-3  # A beta of 0 or 1 has no M-value.
REFERENCE_FEATURES = 300
MAX_DEPTH_RATIO = 100.0
# These transforms normalise each sample by its abundant features.
RELATIVE_TRANSFORMS = ("counts", "log_ratio")
# A value below the detection limit is imputed this many standard deviations below the mean log.
UNDETECTED_DEVIATIONS = 2.0


def _compute_log2(values: Tensor) -> Tensor:
    """Compute the log in float64, because runtimes round a float32 log differently."""
    return (values.double().log() / math.log(2)).float()


def find_abundant_features(rows: Tensor, candidate_mask: Tensor, offset: float) -> Tensor:
    """Return a mask of the candidates with the highest values, which best measure depth."""
    chunks = rows.split(1 << 14, dim=1)
    abundance = torch.cat([(chunk / offset).log1p().nanmean(0) for chunk in chunks])
    abundance = torch.where(candidate_mask, abundance.nan_to_num(), -1)
    count = min(REFERENCE_FEATURES, max(int(candidate_mask.sum()) // 2, min(len(abundance), 3)))
    top_indices = abundance.topk(count).indices
    return torch.zeros_like(candidate_mask).index_fill(0, top_indices, True) & candidate_mask


class Transform(nn.Module):
    """The transform `name`, which is one of `TRANSFORMS`, fitted to `rows`."""

    reference: Tensor  # the indices of the abundant columns
    reference_log_means: Tensor  # of the `reference` columns, over the training rows
    undetected: Tensor  # for "intensity", each column's substitute for 0

    def __init__(self, name: str, rows: Tensor, offset: float, reference: Tensor) -> None:
        super().__init__()
        self.name = name
        self.offset = offset
        log_means = (rows[:, reference] + offset).log().nanmean(0).nan_to_num()
        undetected = _estimate_undetected(rows) if name == "intensity" else torch.empty(0)
        self.register_buffer("reference", reference)
        self.register_buffer("reference_log_means", log_means)
        self.register_buffer("undetected", undetected)

    def estimate_depth(self, rows: Tensor) -> Tensor:
        """Return each sample's depth relative to the training cohort, like DESeq's size factor.

        It is a geometric mean of ratios, which, unlike a total, is robust to missing features.
        """
        if not len(self.reference):
            return torch.ones(1)
        values = rows.index_select(1, self.reference).double()
        missing_mask = values.isnan()
        log_values = (values.clamp(min=0) + self.offset).log()
        log_ratio_sum = torch.where(missing_mask, 0, log_values - self.reference_log_means).sum(
            1, keepdim=True
        )
        observed_count = (~missing_mask).double().sum(1, keepdim=True).clamp(min=1)
        mean_log_ratio = log_ratio_sum / observed_count
        return mean_log_ratio.exp().float().clamp(1 / MAX_DEPTH_RATIO, MAX_DEPTH_RATIO)

    def forward(self, values: Tensor, depth: Tensor, columns: slice | None = None) -> Tensor:
        """Transform `values`, which hold the slice `columns` of the view, or all its columns."""
        match self.name:
            case "m_value":
                betas = values.clamp(BETA_MARGIN, 1 - BETA_MARGIN)
                return _compute_log2(betas / (1 - betas))
            case "intensity":
                substitutes = self.undetected[columns] if columns else self.undetected
                return _compute_log2(torch.where(values <= 0, substitutes, values))
            case "counts":
                return _compute_log2(values.clamp(min=0) / depth + 1)
            case "log" | "log_ratio":
                return _compute_log2((values.clamp(min=0) + self.offset) / depth)
        return values

    def invert_values(self, transformed: Tensor, depth: Tensor) -> Tensor:
        """Return the raw values for which `forward` gives `transformed`, or the nearest result."""
        match self.name:
            case "m_value":
                return (transformed * math.log(2)).sigmoid()
            case "intensity":
                return transformed.exp2()
            case "counts":
                return (transformed.exp2() - 1).clamp(min=0) * depth
            case "log_ratio":
                return (transformed.exp2() * depth - self.offset).clamp(min=0)
            case "log":
                return (transformed.exp2() - self.offset).clamp(min=0)
        return transformed


def _estimate_undetected(rows: Tensor) -> Tensor:
    """Return the intensity that replaces a 0 in each feature.

    Even abundant features drop out at random, which is uninformative about their level. Only a
    feature's missing values in excess of that rate are treated as below the detection limit.
    """
    logs = torch.where(rows > 0, rows, torch.nan).log()
    mean = logs.nanmean(0)
    is_detected = ~mean.isnan()
    row_count = max(len(rows), 1)
    if not is_detected.any():
        return torch.ones_like(mean)
    missing_rate = logs.isnan().sum(0) / row_count
    dropout_rate = missing_rate[mean >= mean[is_detected].quantile(0.75)].median()
    standard_error = (dropout_rate * (1 - dropout_rate) / row_count).sqrt()
    censored_rate = (missing_rate - dropout_rate - 2 * standard_error).clamp(min=0)
    is_well_observed = missing_rate <= missing_rate[is_detected].median()
    deviation = (logs - mean).square().nanmean(0).sqrt()[is_well_observed].median()
    downshift = UNDETECTED_DEVIATIONS * deviation * censored_rate / missing_rate.clamp(min=1e-9)
    return (mean - downshift).exp().nan_to_num(1.0)
