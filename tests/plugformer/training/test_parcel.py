"""Sending work to a new interpreter."""

import sys
from importlib import import_module

import plugformer
from plugformer.training.launching.parcel import pack, unpack


def test_a_script_that_has_two_names_is_sent_by_value(registry, tmp_path, monkeypatch):
    """In a process that `multiprocessing` spawned, `__main__` is also `__mp_main__`."""
    (tmp_path / "spawned.py").write_text("import plugformer\nclass Own(plugformer.Callback):\n    mark = 7\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "its_other_name", script := import_module("spawned"))
    plugformer.register("callback", "own", script.Own)
    exec("parcel = pack(script.Own)", running := {"__name__": "its_other_name", "pack": pack, "script": script})
    del sys.modules["spawned"]
    assert unpack(running["parcel"]).mark == 7 and "spawned" not in sys.modules
