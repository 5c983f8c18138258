import io

import pytest

from tokmix_lens.core.progress import progress_bar


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(("stream", "watched"), [(io.StringIO, False), (Terminal, True), (Notebook, True)])
@pytest.mark.parametrize("wanted", [True, False])
def test_a_bar_is_drawn_only_where_someone_watches(monkeypatch, stream, watched, wanted):
    monkeypatch.setattr("sys.stderr", written := stream())
    with progress_bar(range(3), "counting", wanted) as bar:
        assert list(bar) == [0, 1, 2]
    with progress_bar(None, "counting", wanted, total=3) as bar:
        bar.refresh()
    assert ("counting" in written.getvalue()) == (watched and wanted)
