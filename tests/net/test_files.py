"""Writing a file in a folder that another party can write too."""

import tempfile

from underseal_net.storage import files


def test_a_link_in_place_of_the_new_file_changes_no_other_files_mode(tmp_path, monkeypatch):
    def swapped(**where):
        descriptor, name = make(**where)
        (link := tmp_path / "link").symlink_to(other)
        link.replace(name)
        return descriptor, name

    make, other = tempfile.mkstemp, tmp_path / "other"
    other.mkdir(0o700)
    monkeypatch.setattr(tempfile, "mkstemp", swapped)
    files.write_atomically(tmp_path / "file", b"", 0o644)
    assert other.stat().st_mode & 0o777 == 0o700
