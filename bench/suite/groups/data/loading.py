"""Whole files to the GPU, from the page cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from suite import checks, driver, files
from suite.groups.data import link
from suite.libraries.base import Library, Way
from suite.libraries.cudamem import Cudamem
from suite.libraries.raw import RawDriver
from suite.model import GIB, Case, Cell, Row, Settings, Target, WrongBytesError
from suite.programs.base import Program
from suite.timing import function_timer, rates, sample
from suite.turns import Variant, take_turns

_WINDOW = 0.4  # seconds; a load that takes longer gets one sample
_TURNS_WINDOW = 2  # seconds


@dataclass(frozen=True)
class _Format:
    work: str
    title: str
    nbytes: int
    speedup: float | None = None
    rival: str = ""  # a peer that is close enough for the host's drift to decide the verdict
    tensors: int = 0

    @property
    def names(self) -> list[str]:
        return [f"layers.{index:03}.weight" for index in range(self.tensors)]

    def file(self, settings: Settings) -> Path:
        n = settings.size(self.nbytes)
        if self.tensors:
            return files.safetensors(settings.scratch / "model.safetensors", self.names, n)
        return files.npy(settings.scratch / "array.npy", (n,))


_FORMATS = (
    _Format("load_npy", "load a 1 GiB .npy file", GIB, 1.15, "kvikio"),
    _Format("load_safetensors", "load 4 GiB of safetensors, 256 tensors", 4 * GIB, tensors=256),
)


def rows() -> list[Row]:
    """Return the rows."""
    of_link = Target("speedup", None, "limit")
    return [Row(f.work, f.title, "GB/s", (Target("speedup", f.speedup), of_link)) for f in _FORMATS]


def cases(library: Library, settings: Settings) -> Iterator[Case]:
    """Yield a case for each of the library's ways, or one for all of a rival's."""
    for form in _FORMATS:
        if library.name == form.rival:
            measure = partial(_measure_in_turns, library, form, settings)
            yield Case((form.work,), measure, role="peer", process="turns", forks=True)
            continue
        for way in library.ways_to(form.work):
            measure = partial(_measure, library, way, form, settings)
            yield Case((form.work,), measure, way.variant, library.role_of(way))
    yield from link.cases(library, [form.work for form in _FORMATS], settings)


class _Load(Program):
    """One way of loading one file, and what it last loaded."""

    one_cpu = False

    def __init__(self, library: Library, way: Way, form: _Format, settings: Settings) -> None:
        self.path, self.nbytes = form.file(settings), settings.size(form.nbytes)
        self._library, self._tensors, self._loaded = library, form.names, None
        names = library.prepare(way, path=str(self.path))
        self._load = partial(eval, compile(way.statement, "<way>", "eval"), names)

    def _addresses(self) -> list[int]:
        parts = [self._loaded[name] for name in self._tensors] or [self._loaded]
        if any(part.nbytes * len(parts) != self.nbytes for part in parts):
            raise WrongBytesError("an array has the wrong size")
        return [self._library.address(part) for part in parts]

    def _run(self) -> None:
        self._loaded = self._load()
        driver.drain()

    def time(self, index: int = 0) -> float:
        """Load the file again, into memory that no longer holds it, and return the seconds."""
        if self._loaded is not None:
            addresses = self._addresses()
            for address in addresses:
                checks.poison_device(address, self.nbytes // len(addresses))
            self._loaded = None
        return function_timer(self._run)()

    def check(self) -> None:
        """Compare all that was loaded with the file."""
        checks.expect_device_parts(self._addresses(), files.tail(self.path, self.nbytes))


def _cache(path: Path) -> None:
    if files.cached_share(path) < 1:
        files.read_through(path)


def _measure(library: Library, way: Way, form: _Format, settings: Settings) -> Iterator[Cell]:
    load = _Load(library, way, form, settings)
    _cache(load.path)
    load.time()  # fills the library's pools
    seconds = [load.time()]
    if (seconds[0] < _WINDOW or settings.full) and not settings.smoke:
        seconds += sample([load.time], settings, budget=_WINDOW - seconds[0], least=2)[0]
    load.check()
    yield library.cell(form.work, way, rates(load.nbytes, seconds))


def _start_load(library: Library, way: Way, form: _Format, settings: Settings) -> _Load:
    library.load()
    library.start()
    return _Load(library, way, form, settings)


def _measure_in_turns(rival: Library, form: _Format, settings: Settings) -> Iterator[Cell]:
    """Yield the rival's cells, and new ones for cudamem and the link."""
    _cache(form.file(settings))  # here, or each process would write it
    ours, n, link_n = Cudamem(), settings.size(form.nbytes), settings.size(GIB)
    loads = [(library, way) for library in (ours, rival) for way in library.ways_to(form.work)]
    players = [(*load, n, partial(_start_load, *load, form, settings)) for load in loads]
    # The link goes after cudamem, whose helpers spin for a while and could slow a rival.
    players.insert(1, (RawDriver(), link.WAY, link_n, partial(link.Link, link_n)))
    outcomes = take_turns([Variant(make) for *_, make in players], settings, _TURNS_WINDOW)
    for (library, way, nbytes, _), outcome in zip(players, outcomes, strict=True):
        yield outcome.mark(library.cell(form.work, way, rates(nbytes, outcome.seconds)))
