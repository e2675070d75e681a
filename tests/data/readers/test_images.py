"""Reading NIfTI and Analyze images as views."""

import gzip
import struct
from pathlib import Path

import nibabel
import numpy as np
import pytest

from mocat_mlops.data.readers.images import read_images
from mocat_mlops.errors import MocatError


def parse_nifti(path):
    """Return the voxels of a gzipped NIfTI-1 file, decoded without nibabel."""
    content = gzip.decompress(path.read_bytes())
    shape = struct.unpack_from("<3h", content, 42)
    datatype_code = struct.unpack_from("<h", content, 70)[0]
    offset = int(struct.unpack_from("<f", content, 108)[0])
    dtype = {2: "u1", 16: "<f4"}[datatype_code]
    return np.frombuffer(content, dtype, offset=offset).reshape(shape, order="F")


def test_real_images_match_the_reference_parser(real):
    directory = real("fmri")
    mask = parse_nifti(directory / "mask_derived.nii.gz") > 0
    for mask_file, voxel_mask in ((directory / "mask_derived.nii.gz", mask), (None, mask | True)):
        view = read_images(directory / "con_{sample}.nii.gz", mask_file)
        assert view.rows.samples == [f"0081000{number}" for number in range(1, 9)]
        expected = [parse_nifti(directory / f"con_{sample}.nii.gz") for sample in view.rows.samples]
        np.testing.assert_array_equal(view.rows.values, np.array(expected)[:, voxel_mask])
    analyze_values = read_images(directory / "con_{sample}.hdr").rows.values
    np.testing.assert_array_equal(analyze_values[0], view.rows.values[1])
    with pytest.raises(MocatError, match="both sample 'con_00810002'"):
        read_images(directory)


def write_image(name, shape=(2, 3, 4), voxel_size=2.0):
    Path(name).parent.mkdir(exist_ok=True)
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    nibabel.Nifti1Image(values, np.diag([voxel_size, 2, 2, 1])).to_filename(name)


def test_only_the_model_voxels_are_read():
    write_image("sub-007/sub-007_con.nii")
    pattern = Path("sub-{sample}/sub-{sample}_con.nii")
    rows = read_images(pattern, None, read_images(pattern).coding, ["1_2_3", "0_1_0"]).rows
    assert (rows.samples, rows.values.tolist()) == (["007"], [[23, 4]])


@pytest.mark.parametrize(
    ("image_options", "message"),
    [
        ({"shape": (2, 4, 3)}, "not on the model's grid: it is 2 × 4 × 3 voxels"),
        ({"voxel_size": -2.0}, "not on the model's grid: its voxels lie elsewhere"),
        ({"shape": (2, 3, 4, 5)}, "one 3D map"),
    ],
)
def test_different_grid_is_rejected(image_options, message):
    write_image("old/a.nii.gz")
    write_image("new/b.nii.gz", **image_options)
    with pytest.raises(MocatError, match=message):
        read_images(Path("new"), None, read_images(Path("old")).coding, ["0_0_0"])


def test_truncated_image_is_rejected():
    write_image("maps/a.nii")
    Path("maps/a.nii").write_bytes(Path("maps/a.nii").read_bytes()[:-9])
    with pytest.raises(MocatError, match=r"a\.nii is damaged"):
        read_images(Path("maps"))
