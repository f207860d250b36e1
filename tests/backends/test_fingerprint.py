"""Cached code depends on the maths library that it was linked with."""

import pytest

from flydsl.backends import cuda, emitter, hip
from flydsl.backends.cuda import maths as cuda_maths
from flydsl.backends.hip import maths as hip_maths


@pytest.mark.parametrize(("backend", "maths", "finder"), [(cuda, cuda_maths, "libdevice"), (hip, hip_maths, "ocml")])
def test_every_library_function_brings_the_library_into_the_key(backend, maths, finder, tmp_path, monkeypatch):
    (library := tmp_path / "library.bc").write_bytes(b"version 1")
    monkeypatch.setattr(maths, finder, lambda: library)
    assert [op for op in emitter._LIBRARY if b"version 1" not in backend.fingerprint(op)] == []
    assert b"version 1" not in backend.fingerprint("arith.addf")
