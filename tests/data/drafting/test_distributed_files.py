"""Real downloads read through `mocat data init`, compared with pandas and reference libraries."""

import gzip
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import run_mocat

from mocat_mlops.data.manifest.parser import read_manifest
from mocat_mlops.data.readers.view_reader import read_view

pytestmark = pytest.mark.slow
SILENT_VARIANT_CLASSES = ["Silent", "Intron", "RNA", "IGR", "5'Flank", "3'UTR", "5'UTR"]


def draft_and_read_views(source, *options):
    """Draft a manifest for `source`, and return a samples-by-features frame for each view."""
    run_mocat("data", "init", source, *options, "-o", "m.yaml")
    frames = {}
    for name, spec in read_manifest(Path("m.yaml")).views.items():
        view = read_view(spec)
        frames[name] = pd.DataFrame(view.rows.values, view.rows.samples, view.features)
    return frames


def assert_frames_match(actual, expected):
    expected = expected.rename(index=str, columns=str)
    assert (set(actual.index), set(actual.columns)) == (set(expected.index), set(expected.columns))
    np.testing.assert_allclose(
        actual, expected.loc[actual.index, actual.columns].astype(float), 1e-6
    )


def read_mutation_matrix(path):
    """Return a samples-by-genes frame that is 1 where the MAF has a non-silent mutation."""
    mutations = pd.read_table(path, comment="#")
    samples = mutations["Tumor_Sample_Barcode"].unique()
    mutations = mutations[mutations["Hugo_Symbol"] != "Unknown"]
    mutations = mutations[~mutations["Variant_Classification"].isin(SILENT_VARIANT_CLASSES)]
    counts = pd.crosstab(mutations["Tumor_Sample_Barcode"], mutations["Hugo_Symbol"])
    return counts.reindex(samples, fill_value=0).clip(upper=1)


def read_feature_counts(directory):
    table = pd.read_table(directory / "all_features.out", comment="#", index_col=0).iloc[:, 5:]
    return table.rename(columns=lambda bam: Path(bam).name.removesuffix(".bam")).T


def read_gdc_star(directory):
    table = pd.read_table(directory / "test_set_1.final.tsv.gz", comment="#", index_col=0)
    return table["unstranded"][4:].to_frame("test_set_1").T


def read_salmon(directory):
    files = directory.glob("*.sf")
    return pd.DataFrame(
        {path.stem: pd.read_table(path, index_col=0)["NumReads"] for path in files}
    ).T


def read_maxquant(directory):
    table = pd.read_table(directory / "proteinGroups.txt", index_col=0)
    flags = table[["Reverse", "Potential contaminant", "Only identified by site"]]
    table = table[flags.isna().all(axis=1)].filter(like="LFQ intensity ")
    return table.rename(columns=lambda name: name.removeprefix("LFQ intensity ")).T


def read_olink(directory):
    table = pd.read_csv(directory / "serum_npx_level.csv")
    return table.pivot(index="SampleID", columns="Assay", values="NPX")


def read_maf(directory):
    return read_mutation_matrix(directory / "tcga_laml.maf.gz")


def read_series_matrix(path):
    lines = gzip.decompress(path.read_bytes()).decode().splitlines(keepends=True)
    table = "".join(line for line in lines if not line.startswith("!"))
    return pd.read_table(io.StringIO(table), index_col=0).T


def read_gct(path):
    sizes = path.read_text().splitlines()[1].split()
    table = pd.read_table(path, skiprows=2, index_col=0)
    return table.iloc[-int(sizes[0]) :, -int(sizes[1]) :].T


def read_h5ad(directory):
    import h5py

    with h5py.File(directory / "10x_pbmc68k_reduced.h5ad") as file:
        names = (file[axis][file[axis].attrs["_index"]].asstr()[:] for axis in ("obs", "var"))
        return pd.DataFrame(file["X"][:], *names)


def read_pgen(directory):
    import pgenlib
    import pyarrow as pa

    stem = str(directory / "chr21_phase3_start")
    text = pa.input_stream(f"{stem}.pvar.zst", "zstd").read().decode()
    variants = pd.read_table(io.StringIO(text[text.index("#CHROM") :]))
    samples = pd.read_table(f"{stem}.psam")["#IID"]
    offsets = np.cumsum([0, *variants["ALT"].str.count(",") + 2]).astype(np.uintp)
    alleles = np.empty(2 * len(samples), np.int32)
    counts = {}
    with pgenlib.PgenReader(f"{stem}.pgen".encode(), allele_idx_offsets=offsets) as reader:
        for variant_index, alts in enumerate(variants["ALT"].str.split(",")):
            reader.read_alleles(variant_index, alleles)
            for alt_index in range(len(alts)):
                counts[variant_index, alt_index] = (alleles == alt_index + 1).reshape(-1, 2).sum(1)
    return pd.DataFrame(counts, samples)


@pytest.mark.parametrize(
    ("format_name", "read_expected"),
    [
        ("featurecounts", read_feature_counts),
        ("gdc_star", read_gdc_star),
        ("salmon", read_salmon),
        ("maxquant", read_maxquant),
        ("olink", read_olink),
        ("maf", read_maf),
        ("h5ad", read_h5ad),
    ],
)
def test_directory_with_one_view_matches_the_reference_reader(real, format_name, read_expected):
    options_by_format = {
        "olink": ["--label", "Case_Control"],
        "maf": ["--label", "FAB_classification"],
    }
    options = options_by_format.get(format_name, ["--no-outcome"])
    directory = real("formats") / format_name
    (actual,) = draft_and_read_views(directory, *options).values()
    assert_frames_match(actual, read_expected(directory))


@pytest.mark.parametrize(
    ("format_name", "read_expected"), [("geo", read_series_matrix), ("gct", read_gct)]
)
def test_directory_with_two_studies_matches_the_reference_reader(real, format_name, read_expected):
    directory = real("formats") / format_name
    views = draft_and_read_views(directory, "--no-outcome")
    assert len(views) == 2
    for name, actual in views.items():
        assert_frames_match(actual, read_expected(next(directory.glob(f"{name}.*"))))


@pytest.mark.filterwarnings("ignore:.*without encoding metadata")
@pytest.mark.parametrize("release", ["v0.1.2", "v0.2.4", "v0.3.10", "v0.4.1"])
def test_mudata_of_each_release_matches_anndata(real, release):
    import anndata
    import h5py

    directory = real("formats") / "h5mu" / release
    views = draft_and_read_views(directory, "--numeric", "arange")
    assert views.keys() == {"mod1", "mod2"}
    with h5py.File(directory / "mdata_axis0.h5mu") as file:
        for name, actual in views.items():
            assert_frames_match(actual, anndata.io.read_elem(file["mod"][name]).to_df())


def test_plink_2_matches_pgenlib(real):
    directory = real("formats") / "pgen"
    (actual,) = draft_and_read_views(directory, "--label", "SuperPop").values()
    expected = read_pgen(directory)
    assert list(actual.index) == list(expected.index)
    np.testing.assert_array_equal(actual, expected)


def test_cbioportal_study_matches_pandas(real):
    directory = real("formats") / "cbioportal"
    views = draft_and_read_views(directory, "--label", "OS_STATUS")
    for name in ("cna_log2", "expression_median", "methylation_hm27"):
        table = pd.read_table(directory / f"data_{name}.txt", index_col=0)
        assert_frames_match(views.pop(name), table.drop(columns="Entrez_Gene_Id").T)
    table = pd.read_table(directory / "data_cna_discrete.txt")
    table = table.pivot(index="Sample_Id", columns="Hugo_Symbol", values="Value")
    assert_frames_match(views.pop("cna_discrete"), table)
    sequenced = (directory / "case_lists/cases_sequenced.txt").read_text().split("_ids:")[1].split()
    table = read_mutation_matrix(directory / "data_mutations_extended.maf")
    table = table.reindex(sequenced, fill_value=0).astype(float)
    panels = pd.read_table(directory / "data_gene_panel_matrix.txt", index_col=0)["mutations"]
    for sample, panel in panels.reindex(sequenced).dropna().items():
        definition = (directory / f"data_gene_panel_{panel.lower()}.txt").read_text()
        is_outside = ~table.columns.isin(definition.split("gene_list:")[1].split())
        table.loc[sample, is_outside & (table.loc[sample] == 0)] = np.nan
    assert_frames_match(views.pop("mutations_extended"), table)
    assert not views
