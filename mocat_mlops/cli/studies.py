"""`mocat benchmark`, `mocat ablate` and `mocat biomarkers`."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mocat_mlops.cli import options
from mocat_mlops.cli.common import (
    Command,
    combine_options,
    echo_table,
    get_explicit_option,
    model_option,
)
from mocat_mlops.environment import pause_garbage_collection
from mocat_mlops.settings import defaults

if TYPE_CHECKING:
    from mocat_mlops.jobs.common.method_comparison import MethodComparison
    from mocat_mlops.jobs.common.study_runner import PublishedReport


_comparison_options = combine_options(
    click.option(
        "--folds",
        type=click.IntRange(0, 100),
        default=0,
        help="The number of test folds. The default is a cohort's predefined split, or else 5.",
    ),
    click.option(
        "--holdout",
        type=click.FloatRange(0, 1, max_open=True),
        default=0,
        help="Test on this fraction of the patients, resampled for each run.",
    ),
    options.make_split_option(
        "A table whose COLUMN says train or test. Several, as A,B,C, are a run each."
    ),
    click.option(
        "--runs",
        type=click.IntRange(1, 100),
        default=defaults.RUN_COUNT,
        help="Seeds to run on one split; without one, holdouts to draw.",
    ),
    options.compute_options,
    options.cluster_option,
    options.setting_options,
    options.output_option,
)


def _build_comparison(
    dataset: str, output: Path | None, arguments: dict[str, Any], is_ablation: bool = False
) -> MethodComparison:
    """Validate the values of `_comparison_options` in `arguments`, and load the cohort."""
    folds = arguments.pop("folds")
    holdout = arguments.pop("holdout")
    split = arguments.pop("split")
    del arguments["runs"]
    runs = get_explicit_option("runs")
    if sum(map(bool, (folds, holdout, split))) > 1:
        raise click.UsageError("Give only one of --folds, --holdout and --split.")
    if folds == 1:
        raise click.UsageError("--folds must be at least 2.")
    if runs and (folds or (split and "," in split[1])):
        raise click.UsageError("Each fold, or each column of --split, is a run. Leave --runs out.")
    options.check_inputs_not_overwritten(dataset, output, split and split[0])

    from mocat_mlops.data.loaders.cohort_loader import open_cohort

    cohort = open_cohort(dataset, excluded_path=split[0] if split else None)
    spaces, training_options = options.parse_training_arguments(cohort, **arguments)

    with pause_garbage_collection():
        from mocat_mlops.jobs.common.method_comparison import MethodComparison
    from mocat_mlops.studies.resampling import ResamplingOptions

    return MethodComparison(
        cohort,
        spaces,
        ResamplingOptions(runs, folds, holdout, split),
        training_options,
        is_ablation,
    )


def _echo_study_report(published: PublishedReport) -> None:
    report, report_address, table_address = published
    click.echo(f"\n{report.title}\n")
    echo_table(report.sections[0].table)
    for paragraph in (*report.sections[0].paragraphs, *report.conclusion):
        click.echo(f"\n{textwrap.fill(paragraph, 100)}")
    click.echo(f"\nReport: {report_address}\nTable:  {table_address}")


@click.command(cls=Command, context_settings={"show_default": True})
@options.dataset_option
@click.option(
    "--methods",
    default="quick",
    help="Comma-separated methods and groups. The first is compared with the others.",
)
@options.make_trials_option(
    defaults.TRIAL_COUNT, "The maximum trials of a search or a comparator's grid."
)
@_comparison_options
def benchmark(dataset: str, methods: str, output: Path | None, **arguments: Any) -> None:
    """Compare methods on the same test sets, each tuned inside the training rows.

    Nothing is registered. After an interruption, the same command resumes.

    \b
    quick        mocat, mmn, ensemble, weighted, baseline, sparse, ranks, trees,
                 knn, svm, plsda, splsda
    comparators  knn, svm, lasso, forest, xgboost, grridge, plsda, splsda,
                 nn, cf, gmu, dynamics, mogonet
    networks     mean-majority, mean-spectral, mean-svm, mean-lgc,
                 mean-propagation, and the same five with snf-
    all          every one, with elastic_net

    ridge is another name for baseline. A cohort with a clinical view adds clinical to quick. For
    numbers, survival or several outcomes, the only comparators are elastic_net and forest, and
    quick has elastic_net.
    """
    comparison = _build_comparison(dataset, output, arguments)

    from mocat_mlops.jobs import benchmark as job

    _echo_study_report(job.run_benchmark(comparison, methods, output))


@click.command(cls=Command, context_settings={"show_default": True})
@options.dataset_option
@click.option("--parts", default="all", help="A comma-separated subset of the five parts.")
@options.make_trials_option(
    defaults.ABLATION_TRIAL_COUNT, "Optuna trials for each variant in each run."
)
@_comparison_options
def ablate(dataset: str, parts: str, output: Path | None, **arguments: Any) -> None:
    """Test what each part of the models, and each view, adds.

    Nothing is registered. After an interruption, the same command resumes.

    \b
    modules   MOCAT without its auxiliary classifiers, attention, ConfNet or teacher
    views     both models on each view alone, and on all but each view;
              if named in --parts, on every combination of up to five views
    curves    MOCAT's learning curves, with and without ConfNet
    sweeps    the network classifier over σ², and over K
    shuffled  both models on shuffled labels
    """
    comparison = _build_comparison(dataset, output, arguments, is_ablation=True)

    from mocat_mlops.jobs import ablate as job

    _echo_study_report(job.run_ablation(comparison, parts, output))


@click.command(cls=Command, context_settings={"show_default": True})
@options.dataset_option
@model_option
@click.option(
    "--repeats",
    type=click.IntRange(2, 100),
    default=defaults.RUN_COUNT,
    help="Repeats of cross-validation.",
)
@click.option(
    "--top",
    type=click.IntRange(1, 500),
    default=defaults.TOP_MARKER_COUNT,
    help="Markers to report.",
)
@click.option(
    "--all-rows",
    is_flag=True,
    default=False,
    help="Rank on the model's test patients too, which leaves none to test the ranking.",
)
@options.make_file_option("--gene-sets", "A GMT file, to test the markers for enrichment.")
@options.make_file_option(
    "--gene-map", "A table of features and their genes, for those that are not named by a gene."
)
@options.compute_options
@options.output_option
def biomarkers(
    dataset: str, seed: int, device: str, jobs: int, output: Path | None, **arguments: Any
) -> None:
    """Rank features by how much a model loses without each, out of fold.

    The model's settings are refitted in each fold. Pairs and triples across views follow.
    """
    if arguments["gene_map"] and not arguments["gene_sets"]:
        raise click.UsageError("--gene-map needs --gene-sets.")
    options.check_inputs_not_overwritten(dataset, output, arguments["gene_map"])

    from mocat_mlops.data.loaders.cohort_loader import open_cohort

    cohort = open_cohort(dataset, excluded_path=arguments["gene_map"])

    with pause_garbage_collection():
        from mocat_mlops.jobs import biomarkers as job
    from mocat_mlops.settings.options import TrainingOptions

    training_options = TrainingOptions(seed=seed, device=device, jobs=jobs)
    _echo_study_report(
        job.rank_biomarkers(cohort, job.BiomarkerOptions(**arguments), training_options, output)
    )
