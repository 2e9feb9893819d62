import os
import stat

import pytest
from torch import nn

from gengap_fast import fit_curvature, load_curvature, report
from tests import zoo

MODEL, DATA = nn.Linear(4, 3), zoo.labelled(9, 4)
WRITERS = {
    "report": lambda path: report(MODEL, DATA, DATA, path=path),
    "curvature": lambda path: fit_curvature(MODEL, DATA).save(path),
}


@pytest.mark.parametrize(
    ("writer", "mode"), [("report", 0o600), *(("curvature", m) for m in (0o400, 0o640, 0o666))]
)
def test_replacing_a_file_keeps_its_permissions_and_links_to_it(tmp_path, writer, mode):
    (path := tmp_path / "file").touch()
    path.chmod(mode)
    os.utime(path, (0, 0))
    (link := tmp_path / "link").symlink_to(path)
    WRITERS[writer](link)
    status = path.stat()
    assert (stat.S_IMODE(status.st_mode), link.is_symlink()) == (mode, True)
    assert min(status.st_size, status.st_mtime) > 0


@pytest.mark.parametrize("writer", WRITERS)
def test_only_a_regular_file_is_replaced(tmp_path, writer):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(pipe)
    for path, message in ((pipe, "regular file"), (link, "regular file"), (tmp_path, "a folder")):
        with pytest.raises(ValueError, match=message):
            WRITERS[writer](path)
    assert pipe.is_fifo()


def test_a_file_is_replaced_without_the_calls_that_windows_lacks(tmp_path, monkeypatch):
    (path := tmp_path / "file").touch()
    for name in ("chown", "fchown", "lchown", "fchmod", "getuid", "getgid", "fdatasync"):
        monkeypatch.delattr(os, name, raising=False)
    WRITERS["curvature"](path)
    assert load_curvature(path, MODEL).kind == "ekfac"
