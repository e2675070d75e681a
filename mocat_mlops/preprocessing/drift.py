"""Per-row statistics of how much a view differs from the training cohort."""

import torch
from torch import Tensor, nn

# A fraction of the view's variance. Without it, features with equal means would give 0 / 0.
VARIANCE_EPSILON = 0.01


class DriftStatistics(nn.Module):
    """Three statistics of each row's observed features, each about 1 for a typical patient.

    Distance is the root mean square z-score. Spread is the standard deviation of the row's values,
    relative to the expected one. Slope is that of the row's values against the features' training
    means. Betas passed as M-values have a low spread, and another view's values have no slope.
    """

    by_feature: Tensor
    by_score: Tensor
    by_square: Tensor

    def __init__(self, mean: Tensor, scale: Tensor) -> None:
        super().__init__()
        mean = mean - mean.mean()
        total_deviation = (mean.square() + scale.square()).mean().sqrt().clamp(min=1e-300)
        mean = mean / total_deviation
        scale = scale / total_deviation
        ones = torch.ones_like(mean)
        # A value is mean + scale × z, so each sum over a row is one product with these buffers.
        self.register_buffer("by_feature", torch.stack([ones, mean, mean**2, scale**2], 1).float())
        self.register_buffer("by_score", torch.stack([scale, scale * mean], 1).float())
        self.register_buffer("by_square", torch.stack([ones, scale**2], 1).float())

    def forward(self, scores: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
        """Return the observed counts [rows, 1] and the statistics [rows, 3].

        `scores` and the indicator `observed` are both 0 where a value is missing.
        """
        squares = scores * scores  # onnxruntime's Pow takes twice as long.
        sums = torch.cat(
            [observed @ self.by_feature, scores @ self.by_score, squares @ self.by_square], 1
        )
        observed_count = sums[:, :1]
        moments = sums / observed_count.clamp(min=1)
        # `shift` is scale × z, and the suffix 2 denotes a mean square.
        _, mean, mean2, scale2, shift, shift_mean, z2, shift2 = moments.split(1, 1)
        between = (mean2 - mean * mean).clamp(min=0)  # the variance of the features' means
        covariance = shift_mean - shift * mean
        variance = (between + 2 * covariance + shift2 - shift * shift).clamp(min=0)
        spread = (
            (variance + VARIANCE_EPSILON**2) / (between + scale2 + VARIANCE_EPSILON**2)
        ).sqrt()
        slope = 1 + covariance / (between + VARIANCE_EPSILON)
        return observed_count, torch.cat([z2.sqrt(), spread, slope], 1)
