"""Array files: checksums, format versions and write errors."""

import errno
import json
import os

import numpy as np
import pytest
import safetensors.numpy

from simyard.sims.common.errors import InputError
from simyard.sims.common.storage import load_arrays, save_arrays, write_atomically

ARRAYS = {
    "weight": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "count": np.array(7),
    "mask": np.array([True, False]),
    "empty": np.zeros((0, 3)),
}


def save_raw_header(path, text):
    safetensors.numpy.save_file({"weight": np.ones(2)}, path, {"simyard": text})


def test_arrays_and_header_round_trip(tmp_path):
    path = tmp_path / "file.safetensors"
    save_arrays(path, ARRAYS, {"bounds": (-np.inf, 0.1), "names": {10: "ü", 9: "b"}})
    arrays, header = load_arrays(path)
    np.testing.assert_equal(arrays, ARRAYS)
    assert header == {"format": 2, "bounds": [-np.inf, 0.1], "names": {"10": "ü", "9": "b"}}


def test_every_single_bit_flip_is_detected(tmp_path):
    path = tmp_path / "file.safetensors"
    save_arrays(path, ARRAYS, {"low": -1.5})
    content = path.read_bytes()
    for index in range(len(content)):
        corrupted = bytearray(content)
        corrupted[index] ^= 1 << index % 7
        path.write_bytes(corrupted)
        with pytest.raises(InputError, match=r"file\.safetensors"):
            load_arrays(path)


def test_changed_dtype_is_detected(tmp_path):
    path = tmp_path / "file.safetensors"
    save_arrays(path, ARRAYS, {})
    path.write_bytes(path.read_bytes().replace(b"F32", b"I32"))
    with pytest.raises(InputError, match="checksum"):
        load_arrays(path)


def test_checksum_is_required_from_format_2(tmp_path):
    path = tmp_path / "file.safetensors"
    save_raw_header(path, json.dumps({"format": 1}))
    assert load_arrays(path)[0]["weight"].tolist() == [1, 1]
    save_raw_header(path, json.dumps({"format": 2}))
    with pytest.raises(InputError, match="checksum"):
        load_arrays(path)


@pytest.mark.parametrize(
    "text",
    ["", "[]", "{}", '{"format": "1"}', '{"format": true}', "[" * 200_000],
    ids=lambda text: text[:16],
)
def test_malformed_header_is_an_input_error(tmp_path, text):
    save_raw_header(tmp_path / "file.safetensors", text)
    with pytest.raises(InputError, match=r"file\.safetensors is damaged"):
        load_arrays(tmp_path / "file.safetensors")


def test_full_disk_error_names_the_target(tmp_path, monkeypatch):
    def fail_fsync(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(OSError, match="No space") as caught:
        write_atomically(tmp_path / "report.html", b"text")
    assert caught.value.filename == str(tmp_path / "report.html")
    assert list(tmp_path.iterdir()) == []
