"""Copies a run's files without this machine's paths and name. It knows nothing of their format but gzip."""

import gzip
import os
import re
import socket
import sys
import sysconfig
import zlib
from pathlib import Path

ROOT = Path(__file__).parents[2]
_GZIP_MAGIC = b"\x1f\x8b"


def copy(files, destination, scratch):
    """`scratch` is the folder in which the job ran."""
    folders = _neutral_folders(scratch)
    destination.mkdir(parents=True)
    for file in files:
        content = file.read_bytes()
        if content.startswith(_GZIP_MAGIC):
            members = (_neutral(member, folders, file) for member in _members(content, file))
            content = b"".join(gzip.compress(member, mtime=0) for member in members)
        else:
            content = _neutral(content, folders, file)
        (destination / os.fsdecode(_without_host(os.fsencode(file.name)))).write_bytes(content)


def _neutral_folders(scratch):
    """Maps each folder to its neutral name. The longest come first, since one can lie in another."""
    names = {sys.prefix: "/python", sys.base_prefix: "/python", ROOT: "/job", scratch: "/scratch"}
    library = f"/python/lib/python{sysconfig.get_python_version()}"
    names[sysconfig.get_path("stdlib")] = library
    for folder in [sysconfig.get_path("purelib"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]:
        if folder and Path(folder).resolve() not in (ROOT, ROOT / "tests"):
            names[folder] = f"{library}/site-packages"
    spellings = {
        os.fsencode(spell(folder)): name.encode()
        for folder, name in names.items()
        for spell in (os.path.abspath, os.path.realpath)
    }
    return dict(sorted(spellings.items(), key=lambda item: -len(item[0])))


def _members(content, file):
    while content:
        unpacker = zlib.decompressobj(wbits=31)
        member = unpacker.decompress(content)
        if not unpacker.eof:
            raise ValueError(f"{file.name} ends inside a gzip member")
        yield member
        content = unpacker.unused_data


def _neutral(text, folders, file):
    any_folder = b"(?:%b)(?![\\w-])" % b"|".join(map(re.escape, folders))
    text = _without_host(re.sub(any_folder, lambda found: folders[found[0]], text))
    tops = {folder.split(b"/")[1] for folder in [*folders, os.fsencode(Path.home() / "any")]}
    tops -= {name.split(b"/")[1] for name in folders.values()}
    if left := re.search(rb"(?<![\w.-])/(?:%b)/[\w./-]*" % b"|".join(map(re.escape, tops)), text):
        raise ValueError(f"{file.name} still names {left[0].decode()}")
    return text


def _without_host(text):
    # A short name may also be a part of other words.
    return re.sub(rb"(?<!\w)%b(?!\w)" % re.escape(socket.gethostname().encode()), b"node", text)
