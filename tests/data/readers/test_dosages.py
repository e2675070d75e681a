"""Reading PLINK 2 files written by pgenlib, and dosages in PLINK 2 and VCF."""

from pathlib import Path

import numpy as np
import pgenlib
import pytest
from support.commands import run_mocat

from mocat_mlops.data.core.value_scale import infer_transform, is_genotypes
from mocat_mlops.data.loaders.cohort_loader import open_cohort
from mocat_mlops.data.loaders.model_input import read_rows
from mocat_mlops.data.readers.genotypes.reader import read_genotypes
from mocat_mlops.errors import MocatError

nan = np.nan


def write_pgen(variants, write_variants, **options):
    Path("g.psam").write_text("#FID\tIID\tSEX\nf a 1\nf b 2\nf c NA\n")
    lines = ["##a comment", "#CHROM POS ID REF ALT", *variants]
    Path("g.pvar").write_text("".join(f"{line}\n".replace(" ", "\t") for line in lines))
    with pgenlib.PgenWriter(b"g.pgen", 3, len(variants), **options) as writer:
        write_variants(writer)
    return Path("g.pgen")


def write_vcf(*records, dosage_header='##FORMAT=<ID=DS,Number=A,Type=Float,Description="">\n'):
    """Write a VCF whose `records` each have POS, REF, ALT, FORMAT and three calls."""
    header = '##fileformat=VCFv4.2\n##FORMAT=<ID=GT,Number=1,Type=String,Description="">\n'
    lines = ["#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b c"]
    lines += ["1 {} . {} {} . . . {}".format(*record.split(" ", 3)) for record in records]
    Path("g.vcf").write_text(header + dosage_header + "\n".join([*lines, ""]).replace(" ", "\t"))
    return Path("g.vcf")


def test_multiallelic_pgen_is_read_with_its_reference_flags():
    def write_variants(writer):
        writer.append_alleles(np.array([0, 1, 1, 2, -9, -9], np.int32), allele_ct=3)
        writer.append_biallelic(np.array([0, 1, 2], np.int8))

    for is_provisional, reference_suffix in ((False, " AT"), (True, "")):
        variants = ["1 5 rs1 A G,T", "chr1 9 . AT A"]
        view = read_genotypes(
            write_pgen(variants, write_variants, allele_ct_limit=3, nonref_flags=is_provisional)
        )
        assert (view.rows.samples, view.coding.alleles[2]) == (
            list("abc"),
            f"A/AT 1:9{reference_suffix}",
        )
        np.testing.assert_array_equal(view.rows.values.T, [[1, 1, nan], [0, 1, nan], [0, 1, 2]])
    Path("g.psam").write_text("#IID\na\nb\n")
    with pytest.raises(MocatError, match=r"Cannot read g\.pgen .* 2 samples"):
        read_genotypes(Path("g.pgen"))
    Path("g.pvar").unlink()
    with pytest.raises(MocatError, match=r"Cannot read g\.pvar"):
        read_genotypes(Path("g.pgen"))


def test_dosages_are_equal_in_pgen_and_vcf_for_either_counted_allele():
    dosages = np.array([0.25, 1.9375, -9], np.float32)
    path = write_pgen(
        ["1 5 . A G"], lambda writer: writer.append_dosages(dosages), dosage_present=True
    )
    view = read_genotypes(path)
    np.testing.assert_array_equal(view.rows.values.T, [[0.25, 1.9375, nan]])
    np.testing.assert_array_equal(read_genotypes(path, None, False).rows.values.T, [[nan, 2, nan]])
    model_alleles = dict(zip(view.features, view.coding.alleles, strict=True))
    for options in ({}, {"dosage_header": ""}):
        swapped = read_genotypes(write_vcf("5 G A DS 1.75 0.0625 .", **options), model_alleles)
        np.testing.assert_array_equal(swapped.rows.values, view.rows.values)


def test_vcf_with_dosages_and_calls_is_read_as_either():
    path = write_vcf("5 A G,T GT:DS 0/1:0.75,0.25 1:0.5,0 2/2:.", "7 A G GT 0/0 0/1 ./.")
    expected = [[0.75, 1, 0], [0.25, 0, 2], [0, 1, nan]]
    np.testing.assert_array_equal(read_genotypes(path, None, True).rows.values.T, expected)
    np.testing.assert_array_equal(read_genotypes(path).rows.values[:, 0], [1, 2, 0])
    with pytest.raises(MocatError, match="outside 0 to 2"):
        read_genotypes(write_vcf("5 A G DS 3 1 1"))


def test_model_trained_on_dosages_reads_dosages():
    write_vcf("5 A G GT:DS 0/0:0.25 0/1:0.5 0/0:0")
    Path("labels.csv").write_text("sample,size\na,1\nb,2\nc,4\n")
    assert "dosages: true" in run_mocat("data", "init", ".", "--numeric", "size").stdout
    cohort = open_cohort(".")
    assert cohort.get_settings("g").transform == "none"
    assert next(read_rows(Path("g.vcf"), cohort.schema)).values.ravel().tolist() == [0.25, 0.5, 0]


def test_dosages_are_detected_as_genotypes_and_not_log_transformed():
    rng = np.random.default_rng(0)
    calls = rng.binomial(2, rng.uniform(0.01, 0.3, 300), (80, 300))
    dosages = abs(calls - rng.exponential(0.03, calls.shape)).astype(np.float32)
    assert is_genotypes(dosages)
    assert infer_transform(dosages) == "none"
    assert not is_genotypes(rng.uniform(0, 2, calls.shape).astype(np.float32))
