"""Tests of `trainyard prepare` on CIFAR: source formats, invalid input and downloads."""

import gzip
import hashlib
import pickle
import subprocess
import tarfile
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fakes.http_server import serve_http
from tests.fixtures import cifar
from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.data.readers import download
from trainyard.data.readers.cifar import unpickle_batch
from trainyard.errors import InputError, TrainyardError
from trainyard.storage import parse_storage_path

BINARY_FILES = cifar.make_binary_files()
PYTHON_FILES = cifar.make_python_files()
ARCHIVE = cifar.make_archive({f"cifar-10-batches-bin/{name}": content for name, content in BINARY_FILES.items()})
ARCHIVE_DIGEST = hashlib.sha256(ARCHIVE).hexdigest()


@pytest.fixture
def output_path(tmp_path):
    return parse_storage_path(tmp_path / "data")


@pytest.fixture
def run_prepare(cli, tmp_path, output_path):
    """Return a function that prepares `source`: archive bytes, a mapping of file contents, or a path or URL."""

    def run_prepare(source, **flags):
        path = tmp_path / f"source-{len(list(tmp_path.iterdir()))}"
        if isinstance(source, bytes):
            path.write_bytes(source)
        elif isinstance(source, dict):
            cifar.write_directory(path, source)
        return cli("prepare", source=path if path.exists() else source, out=str(output_path), **flags)

    return run_prepare


def test_real_cifar10_matches_published_statistics(run_prepare, cifar_root, output_path):
    result = run_prepare(cifar_root)
    assert result.splits == {"train": 45_000, "validation": 5000, "test": 10_000}
    assert result.mean == pytest.approx([0.4914, 0.4822, 0.4465], abs=0.005)
    dataset = PreparedDataset(output_path)
    assert dataset.load_splits("test", limit=10)[1].tolist() == [3, 8, 8, 0, 6, 6, 1, 6, 3, 1]
    assert np.bincount(dataset.load_splits("validation")[1]).tolist() == [500] * 10


def test_real_cifar100_uses_fine_labels_and_preserves_pixels(run_prepare, cifar_root, output_path):
    assert run_prepare(cifar_root, dataset="cifar100").classes[:2] == ["apple", "aquarium_fish"]
    images, labels = PreparedDataset(output_path).load_splits("test", limit=1)
    assert bytes([labels[0]]) + images.tobytes() == (cifar_root / "cifar-100-binary/test.bin").read_bytes()[1:3074]


def test_all_source_formats_produce_identical_data(run_prepare, tmp_path, output_path, bucket):
    expected = run_prepare(BINARY_FILES)
    images, labels = PreparedDataset(output_path).load_splits("test")
    expected_pixels, expected_labels = cifar.generate_records(23, seed=1)
    assert np.array_equal(images.reshape(23, -1), expected_pixels)
    assert labels.tolist() == expected_labels.tolist()

    torchvision_root = cifar.write_directory(tmp_path / "torchvision/cifar-10-batches-py", PYTHON_FILES).parent
    (torchvision_root / "cifar-10-python.tar.gz").write_bytes(cifar.make_archive(PYTHON_FILES))
    parse_storage_path(f"{bucket}/mirror/cifar-10-binary.tar.gz").write(ARCHIVE)
    names_with_bom_and_crlf = b"\xef\xbb\xbf\r\n" + BINARY_FILES["batches.meta.txt"].replace(b"\n", b" \r\n\r\n")
    for source in [
        ARCHIVE,
        cifar.make_python_files(protocol=4),
        cifar.make_archive(PYTHON_FILES),
        torchvision_root,
        f"{bucket}/mirror",
        BINARY_FILES | {"batches.meta.txt": names_with_bom_and_crlf},
    ]:
        assert run_prepare(source).data_info == expected.data_info


def test_validation_split_depends_on_seed_and_drops_no_image(run_prepare, output_path):
    data_info = run_prepare(BINARY_FILES).data_info
    assert run_prepare(BINARY_FILES).data_info == data_info
    assert run_prepare(BINARY_FILES, seed=1).data_info != data_info
    images, _ = PreparedDataset(output_path).load_splits("train", "validation")
    assert sorted(map(bytes, images)) == sorted(map(bytes, cifar.generate_records(60)[0]))


def test_sample_dataset_is_reported_as_synthetic(cli, tmp_path, capsys):
    assert cli("prepare", dataset="sample", out=tmp_path).synthetic
    assert "synthetic" in capsys.readouterr().out


#: Invalid sources, by expected error message.
INVALID_SOURCES = {
    "is truncated": BINARY_FILES | {"test_batch.bin": BINARY_FILES["test_batch.bin"][:-1]},
    "record 0 has label 10": BINARY_FILES | {"test_batch.bin": b"\x0a" + BINARY_FILES["test_batch.bin"][1:]},
    "no CIFAR-10 test records": BINARY_FILES | {"test_batch.bin": b""},
    "is missing data_batch_2": BINARY_FILES | {"data_batch_3.bin": BINARY_FILES["data_batch_1.bin"]},
    "lists 2 classes": BINARY_FILES | {"batches.meta.txt": b"a\nb\n"},
    "references posix.getcwd": PYTHON_FILES | {"test_batch": pickle.dumps(cifar.CodeExecutingPickle())},
    "non-integer dtype": PYTHON_FILES | {"test_batch": pickle.dumps({"data": np.array([None])}, 2)},
    "memo index": PYTHON_FILES | {"test_batch": b"\x80\x02Nr\xff\xff\xff\x7f."},
    "several copies": BINARY_FILES | PYTHON_FILES,
    "contains neither": {"notes.txt": b""},
    "points outside": cifar.make_archive({"../data_batch_1.bin": b""}),
    "link or special file": cifar.make_archive(BINARY_FILES, cifar.make_symlink_member()),
    "not a valid": ARCHIVE[:-5],
    "does not exist": "/no/such/directory",
    "gs:// is not supported": "gs://bucket/cifar",
}


@pytest.mark.parametrize("message", INVALID_SOURCES)
def test_invalid_source_is_rejected_and_previous_output_is_preserved(run_prepare, output_path, message):
    run_prepare(BINARY_FILES)
    files_before = output_path.list_files()
    with pytest.raises(InputError, match=message):
        run_prepare(INVALID_SOURCES[message])
    assert output_path.list_files() == files_before


def test_decompression_bomb_is_rejected(run_prepare):
    header = tarfile.TarInfo("data_batch_1.bin")
    header.size = 2**32
    with pytest.raises(InputError, match="unpacks to more than"):
        run_prepare(gzip.compress(header.tobuf() + bytes(2**20)))


@given(st.data())
def test_corrupt_pickle_loads_or_raises_input_error(data):
    content = bytearray(pickle.dumps({b"data": np.arange(6, dtype=np.uint8), b"labels": [1]}, 2))
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert isinstance(unpickle_batch(bytes(content), "data_batch_1"), dict)
    except InputError as error:
        assert "data_batch_1" in str(error)


@pytest.fixture
def mirror_url(monkeypatch):
    """Yield the URL of a server whose n-th response for a path is set by the path's n-th segment.

    A segment is a status code, `complete`, `html`, `truncated` or `timeout`. The last segment repeats.
    """
    monkeypatch.setattr(download, "SOCKET_TIMEOUT_SECONDS", 1)
    requested_paths = []

    def handle_request(request):
        behaviors = request.path.partition("?")[0].strip("/").split("/")
        behavior = behaviors[min(requested_paths.count(request.path), len(behaviors) - 1)]
        requested_paths.append(request.path)
        status = int(behavior) if behavior.isdecimal() else 200
        body = {"complete": ARCHIVE, "html": b"<html>"}.get(behavior, ARCHIVE[:1000])
        request.send_reply(status, body, len(ARCHIVE) if behavior in ("truncated", "timeout") else None)
        if behavior == "timeout":
            time.sleep(2)

    with serve_http(handle_request) as url:
        yield url


def test_download_retries_transient_failures(run_prepare, mirror_url):
    result = run_prepare(f"{mirror_url}/timeout/truncated/503/complete", sha256=ARCHIVE_DIGEST)
    assert result.data_info == run_prepare(BINARY_FILES).data_info


def test_failed_source_falls_back_to_next_source(run_prepare, mirror_url):
    assert run_prepare([f"{mirror_url}/404", f"{mirror_url}/complete"], sha256=ARCHIVE_DIGEST).splits["test"] == 23


@pytest.mark.parametrize(("behavior", "size"), [("truncated", f"1,000 of {len(ARCHIVE):,}"), ("html", "6 of 6")])
def test_failed_download_reports_size_and_digest_and_writes_no_output(
    run_prepare, mirror_url, tmp_path, behavior, size
):
    message = f"got {size} bytes with SHA-256 [0-9a-f]{{64}}, expected {ARCHIVE_DIGEST}"
    with pytest.raises(TrainyardError, match=message):
        run_prepare(f"{mirror_url}/{behavior}", sha256=ARCHIVE_DIGEST)
    assert not (tmp_path / "data").exists()


def test_download_without_sha256_must_match_official_digest(run_prepare, mirror_url):
    with pytest.raises(TrainyardError, match="expected c4a38c50"):
        run_prepare(f"{mirror_url}/complete")


def test_url_credentials_are_redacted_from_result_and_log(run_prepare, mirror_url, capsys):
    url = mirror_url.replace("//", "//user:hunter2@") + "/truncated/complete?signature=hunter2"
    result = run_prepare(url, sha256=ARCHIVE_DIGEST)
    assert "hunter2" not in result.model_dump_json() + capsys.readouterr().err


def test_download_rejects_self_signed_certificate(run_prepare, tmp_path):
    certificate = tmp_path / "self-signed.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
    subprocess.run([*command, "-keyout", certificate, "-out", certificate], check=True, capture_output=True)
    with (
        serve_http(lambda request: request.send_reply(200, ARCHIVE), certificate) as url,
        pytest.raises(TrainyardError, match="SSLError"),
    ):
        run_prepare(url, sha256=ARCHIVE_DIGEST)
