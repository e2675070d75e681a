"""The garbage collector's state is restored after each temporary change."""

import gc

import pytest

from mocat_mlops import environment


def test_collection_resumes_after_a_failed_import():
    freeze_count = gc.get_freeze_count()
    with pytest.raises(ImportError), environment.pause_garbage_collection():  # noqa: PT012
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled()
    assert bool(gc.get_freeze_count()) == bool(freeze_count)


def test_threshold_is_restored_after_nested_calls(monkeypatch):
    monkeypatch.setattr(environment, "GC_THRESHOLD", 123_456)
    threshold = gc.get_threshold()
    with environment.configure_process(), environment.configure_process():
        assert gc.get_threshold()[0] == 123_456
    assert gc.get_threshold() == threshold
