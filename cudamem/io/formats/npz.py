"""NumPy's .npz files: a zip archive of .npy files, which np.savez does not compress."""

from functools import partial

from cudamem.io.formats import npy
from cudamem.io.formats.files import Stored
from cudamem.io.formats.zips import Archive


class Members:
    """The arrays of a .npz file, under the names that np.load gives them."""

    def __init__(self, archive: Archive) -> None:
        self.file = archive.file
        self._archive = archive
        self.entries = {name.removesuffix(".npy"): name for name in archive.members}
        if archive.members and not any(name.endswith(".npy") for name in archive.members):
            raise self.file.error(
                "this is a zip archive, but not from np.savez or torch.save; unpack it"
            )
        if len(self.entries) < len(archive.members):
            raise self.file.error("it has two members whose names differ only by .npy")

    def skeleton(self) -> None:
        """Return None, since the arrays are never nested."""

    def tensor(self, name: str) -> Stored:
        """Return one array. Only here is its header read, so unreadable ones can be skipped."""
        member, what = self.entries[name], f"array {name!r}"
        start = self._archive.offset(member)

        def error(cause: str) -> ValueError:
            return self.file.error(f"{what}: {cause}")

        def read(nbytes: int) -> bytes:
            if len(data := stream.read(nbytes)) < nbytes:
                raise error("it is cut short within the .npy header")
            return data

        with self._archive.stream(member) as stream:
            if stream.read(len(npy.MAGIC)) != npy.MAGIC:
                raise error("it is not a .npy file; choose the others with names=")
            stored = npy.parse_header(read, error)
        self.file.check_layout(stored, what)
        size = self._archive.members[member].file_size
        if (needed := stored.offset + stored.nbytes) != size:
            raise error(f"it has {size} bytes, but its shape {stored.shape} makes {needed}")
        if start is None:
            return stored._replace(inflate=partial(self._archive.stream, member))
        return stored._replace(offset=start + stored.offset)
