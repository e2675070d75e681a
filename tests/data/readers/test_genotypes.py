"""Genotype readers, compared with parsers written from the specifications and with a .ped."""

import gzip
import re
import struct
import sys
import zlib
from contextlib import suppress
from itertools import product
from pathlib import Path

import bed_reader
import cyvcf2
import numpy as np
import pytest

from mocat_mlops.data.core.schema import Schema
from mocat_mlops.data.readers.genotypes.reader import read_genotypes
from mocat_mlops.data.readers.genotypes.variants import recode_to_minor_alleles
from mocat_mlops.errors import MocatError

HEADER = (
    '##fileformat=VCFv4.2\n##FORMAT=<ID=GT,Number=1,Type=String,Description="">\n'
    '##FORMAT=<ID=DP,Number=1,Type=Integer,Description="">\n##contig=<ID=1>\n'
    '##INFO=<ID=END,Number=1,Type=Integer,Description="">\n'
    "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT 007 NA c\n"
)
nan = np.nan


def write_vcf(*records):
    """Write a VCF of three samples, and return its path.

    Each record has CHROM, POS, ID, REF, ALT, three calls, and optionally INFO and FORMAT.
    """
    layout = "{0} {1} {2} {3} {4} . . {8} {9} {5} {6} {7}"
    lines = []
    for record in records:
        fields = record.split()
        default_fields = [".", "GT"][len(fields) - 8 :]
        lines.append(layout.format(*fields, *default_fields))
    Path("g.vcf").write_text((HEADER + "\n".join(lines) + "\n").replace(" ", "\t"))
    return Path("g.vcf")


def write_bed(*records):
    """Write a PLINK 1 file set, and return the path of the .bed.

    Each record has a position, an id, two alleles and three counts of the first allele.
    """
    positions, ids, first_alleles, second_alleles, allele_counts = zip(
        *map(str.split, records), strict=True
    )
    properties = {
        "sid": ids,
        "allele_1": first_alleles,
        "allele_2": second_alleles,
        "chromosome": ["1"] * len(ids),
    }
    values = np.array([list(digits) for digits in allele_counts], float).T
    bed_reader.to_bed("g.bed", values, properties | {"bp_position": list(map(int, positions))})
    return Path("g.bed")


def convert_to_bcf(path):
    source = cyvcf2.VCF(str(path))
    target = cyvcf2.Writer("g.bcf", source, mode="wb")
    for record in source:
        target.write_record(record)
    target.close()
    return Path("g.bcf")


def get_model_alleles(view):
    return dict(zip(view.features, view.coding.alleles, strict=True))


def format_allele_counts(view):
    """Return a string per variant, with one digit per sample and "." for a missing call."""
    cells = np.where(np.isnan(view.rows.values), ".", np.nan_to_num(view.rows.values).astype("U1"))
    return dict(zip(view.features, map("".join, cells.T), strict=True))


@pytest.mark.parametrize("name", ["plinkhapmap", "sample"])
def test_real_bed_matches_its_decoded_bits(real, name):
    path = real("plink") / f"{name}.bed"
    view = read_genotypes(path)
    sample_count, variant_count = view.rows.values.shape
    bits = np.unpackbits(np.fromfile(path, np.uint8, offset=3), bitorder="little")
    pairs = bits.reshape(variant_count, -1, 2)[:, :sample_count]
    np.testing.assert_array_equal(view.rows.values, np.array([2, nan, 1, 0])[pairs @ [1, 2]].T)
    assert (sample_count, variant_count) == {"plinkhapmap": (60, 5000), "sample": (120, 20)}[name]


def test_real_bed_matches_its_ped(real):
    view = read_genotypes(real("plink") / "sample.bed")
    ped_text = gzip.decompress((real("plink") / "sample.ped.gz").read_bytes()).decode()
    rows = [line.split() for line in ped_text.splitlines()]
    calls = np.array([row[6:] for row in rows]).reshape(120, 20, 2)
    counted_alleles = np.array([pair[0] for pair in view.coding.alleles])[:, None]
    assert view.rows.samples == [row[1] for row in rows]
    expected = np.where((calls == "0").any(2), nan, (calls == counted_alleles).sum(2))
    np.testing.assert_array_equal(view.rows.values, expected)


@pytest.mark.parametrize("name", ["CEU_Exon", "chr22", "hapmap_exome_chr22"])
def test_real_vcf_matches_its_parsed_text(real, name):
    path = real("vcf") / f"{name}.vcf.gz"
    lines = gzip.decompress(path.read_bytes()).decode().splitlines()
    header, *records = (line.split("\t") for line in lines if not line.startswith("##"))
    expected = []
    for record in records:
        calls = [re.split("[/|]", cell.split(":")[0]) for cell in record[9:]]
        for alt in range(1, record[4].count(",") + 2):
            expected.append(
                [nan if "." in call else 2 * call.count(str(alt)) / len(call) for call in calls]
            )
    view = read_genotypes(path)
    assert view.rows.samples == header[9:]
    np.testing.assert_array_equal(view.rows.values.T, expected)
    np.testing.assert_array_equal(
        read_genotypes(path, get_model_alleles(view)).rows.values.T, expected
    )


def test_multiallelic_haploid_and_partial_calls_are_read():
    view = read_genotypes(
        write_vcf("chr1 5 rs1 A G,T 0|1 1/2 ./1", "X 9 . c t 1 0 0/1", "1 5 rs1 A C 1/1 ./. 0/0")
    )
    assert view.rows.samples == ["007", "NA", "c"]
    assert view.coding.alleles == ["G/A 1:5 A", "T/A 1:5 A", "T/C X:9 C", "C/A 1:5 A"]
    assert format_allele_counts(view) == {
        "rs1": "11.",
        "1:5:A:T": "01.",
        "X:9:C:T": "201",
        "1:5:A:C": "2.0",
    }


def test_format_1_model_alleles_are_counted_in_any_allele_order(caplog):
    model_alleles = dict.fromkeys(["same", "swapped", "third", "fixed", "X:6:A:G", "other"], "G/A")
    expected = [[0, 1, 2], [2, 1, 0], [0, nan, 2], [2, 2, nan], [2, 1, 0]]
    view = read_genotypes(
        write_vcf(
            "1 1 same A G 0/0 0/1 1/1",
            "1 2 swapped G A 0/0 0/1 1/1",
            "1 3 third A T,G 0/0 0/1 2/2",
            "1 4 fixed G . 0/0 0/0 ./.",
            "1 5 other A C 0/0 0/1 1/1",
            "chrX 6 new_id G A 0/0 0/1 1/1",
        ),
        model_alleles,
    )
    assert view.features == list(model_alleles)[:5]
    np.testing.assert_array_equal(view.rows.values.T, expected)
    assert "1 variant (other)" in caplog.text
    properties = {
        "sid": ["same", "swapped", "fixed", "."],
        "chromosome": ["1", "1", "1", "23"],
        "bp_position": [1, 2, 4, 6],
        "allele_1": ["G", "A", "0", "A"],
        "allele_2": ["A", "G", "G", "G"],
    }
    bed_reader.to_bed(
        "g.bed", np.array([[0, 1, 2], [0, 1, 2], [0, 0, nan], [0, 1, 2]]).T, properties
    )
    actual = read_genotypes(Path("g.bed"), model_alleles).rows.values.T
    np.testing.assert_array_equal(actual, expected[:2] + expected[3:])


def test_the_minor_allele_is_counted():
    view = read_genotypes(
        write_vcf("1 1 a A G 1/1 1/1 0/0", "1 2 b A G 0/1 0/0 ./.", "1 3 c A G 1/1 0/0 0/1")
    )
    schema, flipped = recode_to_minor_alleles(
        Schema({"v": view.features}, {"v": view.coding}), view.rows.values
    )
    assert (schema.get_coding("v").alleles, flipped.tolist()) == (
        ["A/G 1:1 A", "G/A 1:2 A", "A/G 1:3 A"],
        [True, False, True],
    )


def test_monomorphic_site_is_matched_by_position():
    view = read_genotypes(write_vcf("1 1 . A . 0/0 0/0 0/0"), {"1:1:A:G": "G/A"})
    assert view.rows.values.T.tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("convert_file", [Path, convert_to_bcf])
@pytest.mark.parametrize("variant_id", [".", "rs1"])
def test_insertion_does_not_match_deletion_with_the_same_alleles(convert_file, variant_id):
    insertion = f"1 9 {variant_id} A AT 0/0 0/1 1/1"
    deletion = f"1 9 {variant_id} AT A 0/0 0/0 0/1"
    view = read_genotypes(convert_file(write_vcf(insertion, deletion)))
    insertion_name, deletion_name = view.features
    assert format_allele_counts(view) == {insertion_name: "012", "1:9:AT:A": "001"}
    assert format_allele_counts(
        read_genotypes(convert_file(write_vcf(deletion, insertion)), get_model_alleles(view))
    ) == format_allele_counts(view)
    assert format_allele_counts(
        read_genotypes(convert_file(write_vcf(deletion)), get_model_alleles(view))
    ) == {deletion_name: "001"}
    with pytest.raises(MocatError, match="no variants of this model's"):
        read_genotypes(convert_file(write_vcf(deletion)), {insertion_name: view.coding.alleles[0]})


def test_plink_indels_without_a_reference_allele_match_only_if_unambiguous(caplog):
    snp = "5 snp G A 012"
    snp_record = "1 5 snp A G 0/0 0/1 1/1"
    insertion = "1 9 . A AT 0/0 0/1 1/1"
    deletion = "1 9 . AT A 0/0 0/0 0/1"
    insertion_model = get_model_alleles(read_genotypes(write_vcf(snp_record, insertion)))
    both_indels_model = get_model_alleles(
        read_genotypes(write_vcf(snp_record, insertion, deletion))
    )
    plink_model = get_model_alleles(read_genotypes(write_bed(snp, "9 rs1 AT A 012")))
    assert (
        format_allele_counts(read_genotypes(write_bed(snp, "9 . A AT 210"), insertion_model))[
            "1:9:A:AT"
        ]
        == "012"
    )
    assert "by letters alone" in caplog.text
    named_path = write_bed(snp, "9 1:9:AT:A A AT 001", "9 1:9:A:AT AT A 012")
    assert format_allele_counts(
        read_genotypes(named_path, both_indels_model)
    ) == format_allele_counts(read_genotypes(named_path))
    assert read_genotypes(write_bed(snp, "9 1:9:AT:A A AT 001"), insertion_model).features == [
        "snp"
    ]
    assert read_genotypes(write_bed(snp, "9 . AT A 012"), both_indels_model).features == ["snp"]
    ambiguous_path = write_bed(snp, "9 rs1 AT A 012", "9 rs1 A AT 001")
    for model_alleles in (None, insertion_model, plink_model):
        assert read_genotypes(ambiguous_path, model_alleles).features == ["snp"]
    assert read_genotypes(write_vcf(snp_record, deletion, insertion), plink_model).features == [
        "snp"
    ]
    assert read_genotypes(write_bed(snp, "9 rs2 AT A 012"), plink_model).features == ["snp"]


def test_format_1_matches_padded_alleles_and_warns_of_ambiguity(caplog):
    path = write_vcf("1 9 . CTT CT,CTTT 0/1 1/1 0/2")
    assert format_allele_counts(read_genotypes(path, {"1:9:CT:CTT": "CT/CTT"})) == {
        "1:9:CT:CTT": "12."
    }
    assert "by letters alone" in caplog.text


@pytest.mark.parametrize("convert_file", [Path, convert_to_bcf])
def test_split_and_joined_multiallelic_sites_have_equal_counts(convert_file):
    joined = ["1 5 rs1 A G,T 0/2 1/2 1/1", "1 9 . CTT CT,CTTT,GTT,CTA 0/1 2/3 4/4"]
    split = [
        "1 5 rs1 A T 0/1 0/1 0/0",
        "1 5 rs1 A G 0/0 1/0 1/1",
        "1 9 . CT C 0/1 0/0 0/0",
        "1 9 . C CT 0/0 1/0 0/0",
        "1 9 . C G 0/0 0/1 0/0",
        "1 11 . T A 0/0 0/0 1/1",
    ]
    for training_records, scoring_records in ((joined, split), (split, joined)):
        view = read_genotypes(convert_file(write_vcf(*training_records)))
        assert sorted(format_allele_counts(view).values()) == [
            "002",
            "010",
            "010",
            "012",
            "100",
            "110",
        ]
        assert format_allele_counts(
            read_genotypes(convert_file(write_vcf(*scoring_records)), get_model_alleles(view))
        ) == format_allele_counts(view)


@pytest.mark.parametrize("convert_file", [Path, convert_to_bcf])
@pytest.mark.parametrize("symbolic_allele", ["<NON_REF>", "<*>"])
def test_gvcf_reference_blocks_are_read_as_reference_calls(convert_file, symbolic_allele):
    sites = ["10 start A G", "15 inside CT C", "20 end C T", "21 called A G", "21 third A T"]
    sites += ["35 unread A G", "41 beyond A G"]
    model_alleles = get_model_alleles(
        read_genotypes(write_vcf(*(f"1 {site} 0/0 0/1 1/1" for site in sites)))
    )
    model_alleles["end"] = "C/T 1:20 C"
    path = write_vcf(
        f"1 10 . A {symbolic_allele} 0/0 0/0 ./. END=20",
        f"1 21 . A G,{symbolic_allele} 0/1 0/0 0/2",
        f"1 30 . T {symbolic_allele} 0/0:0 0/0:9 0/0:. END=40 GT:DP",
    )
    assert format_allele_counts(read_genotypes(convert_file(path), model_alleles)) == {
        "start": "00.",
        "inside": "00.",
        "end": "22.",
        "called": "10.",
        "third": ".0.",
        "unread": ".00",
    }
    assert format_allele_counts(read_genotypes(convert_file(path))) == {"1:21:A:G": "10."}


def test_positions_are_ignored_in_another_genome_build(caplog):
    model_alleles = {"a": "G/A 1:1 A", "b": "G/A 1:2 A", "c": "G/A 1:55 A"}
    path = write_vcf(
        "1 2 . A G 0/0 0/0 0/1", "1 7 a A G 0/0 0/1 1/1", "1 50 . A <*> 0/0 0/0 0/0 END=60"
    )
    assert format_allele_counts(read_genotypes(path, model_alleles)) == {"a": "012"}
    assert "another genome build" in caplog.text


def test_palindromic_variants_are_dropped_on_the_opposite_strand(caplog):
    same_strand_path = write_bed("1 a G A 012", "2 b C A 012", "3 at T A 012", "4 cg C G 012")
    model_alleles = get_model_alleles(read_genotypes(same_strand_path))
    assert len(read_genotypes(same_strand_path, model_alleles).features) == 4
    for flipped_path in (
        write_bed("1 a C T 012", "2 b T G 210", "3 at A T 012", "4 cg G C 012"),
        write_vcf("1 1 a T C 0/0 0/1 1/1", "1 2 b A C 0/0 0/1 1/1", "1 3 at T A 0/0 0/1 1/1"),
    ):
        assert format_allele_counts(read_genotypes(flipped_path, model_alleles)) == {
            "a": "012",
            "b": "012",
        }
    assert "left out 2 variants (at, cg), as the strand" in caplog.text


def encode_bgzf_block(content):
    compressed = zlib.compress(content, wbits=-15)
    header = b"\x1f\x8b\x08\x04\0\0\0\0\0\xff\x06\0BC\x02\0"
    trailer = struct.pack("<II", zlib.crc32(content), len(content))
    return header + struct.pack("<H", len(compressed) + 25) + compressed + trailer


def test_bgzip_file_truncated_at_a_block_boundary_is_rejected():
    plain_path = write_vcf("1 1 a A G 0/0 0/1 1/1")
    compressed_path = Path("g.vcf.gz")
    compressed_path.write_bytes(gzip.compress(plain_path.read_bytes()))
    assert read_genotypes(compressed_path).features == ["a"]
    compressed_path.write_bytes(encode_bgzf_block(plain_path.read_bytes()) + encode_bgzf_block(b""))
    for path in (compressed_path, convert_to_bcf(plain_path)):
        assert read_genotypes(path).features == ["a"]
        path.write_bytes(path.read_bytes()[:-28])
        with pytest.raises(MocatError, match="cut short"):
            read_genotypes(path)


def test_corrupt_vcf_raises_an_error_or_shifts_no_call():
    path = write_vcf("1 1 a A G 0/0 0/1 1/1", "1 2 b A G 1/1 0/0 0/1")
    intact = path.read_bytes()
    expected = read_genotypes(path).rows.values
    path.write_bytes(intact + b"\n\n")
    np.testing.assert_array_equal(read_genotypes(path).rows.values, expected)
    for offset, replacement, deleted_count in product(
        range(intact.index(b"#CHROM") - 60, len(intact)),
        (b"", b"\t", b"\n", b"x", b"\0", b":"),
        (0, 1),
    ):
        path.write_bytes(intact[:offset] + replacement + intact[offset + deleted_count :])
        with suppress(MocatError):
            values = read_genotypes(path).rows.values
            assert values.shape == (3, 2)
            assert (values != expected).sum() <= (3 if replacement == b"x" else 1)


def test_truncated_files_and_missing_cyvcf2_raise_errors(monkeypatch):
    bed_reader.to_bed("g.bed", np.ones((5, 4)))
    Path("g.bed").write_bytes(Path("g.bed").read_bytes()[:-1])
    with pytest.raises(MocatError, match=r"5 samples of its \.fam by the 4 variants"):
        read_genotypes(Path("g.bed"))
    path = write_vcf("1 1 a A G 0/0 0/1 1/1", "1 2 b A G 0/0 0/1 1/1")
    path.write_text(path.read_text()[:-5])
    with pytest.raises(MocatError, match="line 8 is not a VCF record"):
        read_genotypes(path)
    monkeypatch.setitem(sys.modules, "cyvcf2", None)
    with pytest.raises(MocatError, match=r"pip install '\.\[genotypes\]'"):
        read_genotypes(path)
