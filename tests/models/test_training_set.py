"""MOCAT's training set: its projections, its mixed rows and the teacher's targets."""

import pytest
import torch
from numpy.testing import assert_allclose
from support.model_fitting import generate_dataset

from mocat_mlops.models.mocat.training_set import MIN_DISTILLATION_ROWS, build_training_set
from mocat_mlops.models.teacher import fit_teacher
from mocat_mlops.settings.models import MocatSettings

PATIENT_COUNT = 40
# Without projection or weighting, the training set has the dataset's own columns.
UNPROJECTED = MocatSettings(components=0, weighting_power=0.0)


@pytest.fixture(scope="module")
def inputs():
    """Return a dataset whose first ten patients lack the second view, its teacher and objective."""
    dataset, outcome = generate_dataset("regression", PATIENT_COUNT, widths=(20, 30))
    dataset.views[1][:10] = 0
    dataset.present[:10, 1] = 0
    return dataset, fit_teacher(dataset, outcome.objective, ()), outcome.objective


def test_a_mixed_row_has_the_label_and_views_of_its_recipient(inputs):
    dataset, _, _ = inputs
    augmented = build_training_set(*inputs, UNPROJECTED, ()).dataset
    assert len(augmented.y) == MIN_DISTILLATION_ROWS
    recipients = (augmented.y[:, None] == dataset.y).int().argmax(1)
    assert torch.equal(recipients[:PATIENT_COUNT], torch.arange(PATIENT_COUNT))
    assert torch.equal(augmented.present, dataset.present[recipients])
    for view, original, has_view in zip(
        augmented.views, dataset.views, augmented.present.T.bool(), strict=True
    ):
        assert not view[~has_view].any()
        assert view[has_view].all()  # No value is taken from a donor who lacks the view.
        assert (view[:, None] == original).any(1).all()
        assert 0.1 < (view != original[recipients]).float().mean() < 0.3


def test_a_member_learns_the_weighted_teacher_outputs_of_every_row(inputs):
    _, teacher, _ = inputs
    training_set = build_training_set(*inputs, UNPROJECTED, ())
    ridge_outputs, sparse_outputs = teacher.compute_outputs(training_set.dataset.views)
    member = training_set.create_member(MocatSettings(teacher_sparsity=0.25))
    assert_allclose(member.teacher_outputs, 0.75 * ridge_outputs + 0.25 * sparse_outputs, atol=1e-5)


def test_removing_the_teacher_leaves_inputs_that_ignore_the_labels(inputs):
    dataset, _, objective = inputs
    settings = MocatSettings(components=5, weighting_power=0.0)
    shuffled = dataset._replace(y=dataset.y.flip(0))
    guided = build_training_set(*inputs, settings, ())
    other = build_training_set(
        shuffled, fit_teacher(shuffled, objective, ()), objective, settings, ()
    )
    unguided = guided.remove_teacher()
    assert not torch.allclose(guided.dataset.views[0], other.dataset.views[0])
    for view, other_view, projected in zip(
        unguided.dataset.views,
        other.remove_teacher().dataset.views,
        unguided.projections(dataset.views),
        strict=True,
    ):
        assert_allclose(view, other_view, atol=1e-5)
        assert_allclose(view, projected, atol=1e-5)
