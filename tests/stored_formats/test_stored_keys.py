"""No stored name or key changes. stored_keys.json may gain entries, and must never lose one."""

import dataclasses
import json
import pkgutil
from pathlib import Path

import onnx
import pytest
import safetensors.torch
import torch

from mocat_mlops.bundle.metadata import METADATA_KEY, read_bundle_info
from mocat_mlops.export import module_state
from mocat_mlops.models.ridge_solver import LinearHead
from mocat_mlops.stored_format import STORED_TYPES, decode_record, encode_record, get_stored_type
from mocat_mlops.tracking.resolve import find_bundle

SNAPSHOT = json.loads(Path(__file__).with_name("stored_keys.json").read_text())


@pytest.fixture(scope="module")
def released_bundles(format2_project):
    bundles = [onnx.load(path) for path in format2_project.glob("registry/versions/**/*.onnx")]
    assert len(bundles) == 22
    return bundles


def read_properties(bundle):
    return {entry.key: entry.value for entry in bundle.metadata_props}


def read_module_tree(content):
    """Return the stored tree with each tensor's bytes inline, as tensor numbering is arbitrary."""
    tensors = safetensors.torch.load(content)

    def inline_tensor(entry):
        is_tensor = entry.keys() == {"tensor"}
        return tensors[entry["tensor"]].numpy().tobytes() if is_tensor else entry

    return json.loads(tensors["modules"].numpy().tobytes(), object_hook=inline_tensor)


def get_setting_names(stored_metadata):
    """Return the names without view suffixes, less those that only some fitted models have."""
    names = {key.partition(".")[0] for key in stored_metadata["settings"]}
    return names - {"lead", "leading_view", "confidence_slope", "confidence_intercept"}


def test_the_table_matches_the_snapshot():
    keys_by_name = {}
    for name, (class_path, _) in STORED_TYPES.items():
        stored_type = get_stored_type(pkgutil.resolve_name(class_path))
        keys_by_name[name] = " ".join(stored_type.attribute_by_key)
    assert keys_by_name == SNAPSHOT


@pytest.mark.parametrize("name", [name for name in STORED_TYPES if "." not in name])
def test_every_field_of_a_record_has_a_key(name):
    cls = pkgutil.resolve_name(STORED_TYPES[name][0])
    if dataclasses.is_dataclass(cls):
        attributes = {field.name for field in dataclasses.fields(cls)}
    else:
        attributes = set(cls._fields)
    assert attributes == set(get_stored_type(cls).attribute_by_key.values())


def test_released_modules_are_written_back_unchanged(released_bundles):
    for bundle in released_bundles:
        content = bundle.training_info[0].initialization.initializer[0].raw_data
        rewritten = module_state.serialize_module(module_state.deserialize_module(content))
        assert read_module_tree(rewritten) == read_module_tree(content)


def test_released_metadata_is_written_back_unchanged(released_bundles):
    def drop_later_keys(entry):
        later_keys = ("time_unit", "entry", "metric_horizons")
        return {key: value for key, value in entry.items() if key not in later_keys}

    for bundle in released_bundles:
        properties = read_properties(bundle)
        rewritten = read_bundle_info(properties, "the fixture").to_json()
        actual = json.loads(rewritten, object_hook=drop_later_keys)
        assert actual == json.loads(properties[METADATA_KEY])


@pytest.mark.parametrize("suffix", ["", "-mmn", "-ensemble", "-linear"])
def test_a_new_bundle_has_the_keys_of_a_released_one(project, released_bundles, suffix):
    """This covers the keys that are not class attributes, such as those of `settings`."""
    path, _ = find_bundle(f"registry:/mocat{suffix}/1")
    actual = json.loads(read_properties(onnx.load(path))[METADATA_KEY])
    released = (json.loads(read_properties(bundle)[METADATA_KEY]) for bundle in released_bundles)
    expected = next(stored for stored in released if stored["name"] == f"classes{suffix}")

    assert expected.keys() <= actual.keys()
    model_metadata = actual
    if suffix == "-linear":  # Another linear model may be selected, so compare the member's keys.
        ensemble_path, _ = find_bundle("registry:/mocat-ensemble/1")
        ensemble = json.loads(read_properties(onnx.load(ensemble_path))[METADATA_KEY])
        model_metadata = ensemble["members"]["weighted"]
    assert get_setting_names(expected) <= get_setting_names(model_metadata)
    actual_preprocessing = next(iter(actual["preprocessing"].values()))
    assert expected["preprocessing"]["rna"].keys() <= actual_preprocessing.keys()


def test_a_renamed_attribute_keeps_its_key(monkeypatch):
    @dataclasses.dataclass
    class Record:
        row_count: int

    class_path = f"{Record.__module__}.{Record.__qualname__}"
    monkeypatch.setitem(STORED_TYPES, "Record", (class_path, "rows:row_count"))
    assert encode_record(Record(3)) == {"rows": 3}
    assert decode_record(Record, {"rows": 3, "added_later": 1}) == Record(3)


def test_an_undeclared_class_or_attribute_is_not_stored():
    with pytest.raises(TypeError, match="add it to STORED_TYPES"):
        module_state.serialize_module(torch.nn.ReLU())

    head = LinearHead(torch.ones(2, 2), torch.zeros(2), torch.nn.Softmax(1))
    head.undeclared = 1
    with pytest.raises(TypeError, match="no key for the attribute 'undeclared'"):
        module_state.serialize_module(head)
