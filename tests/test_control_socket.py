"""The daemon's control socket."""

import asyncio
import os
import shutil

import uvloop

from accfilter.daemon import control, control_server


def test_it_answers_though_another_thread_opens_a_file_as_it_starts(tmp_path, stack, monkeypatch):
    def open_files(_):
        for _ in range(8):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))

    async def status():
        return {"mode": "tag"}

    async def ask():
        async with control_server.serving(tmp_path, {"status": status}):
            answers.extend(await asyncio.to_thread(control.ask, tmp_path, "status"))

    answers = []
    monkeypatch.setattr(control_server, "hand_to_owner_of_folder", open_files)
    monkeypatch.setattr(control, "_ANSWER_SECONDS", 10)
    uvloop.run(ask())
    assert answers == [{"mode": "tag"}]
    assert not list(tmp_path.iterdir())


def test_a_model_that_cannot_be_loaded_counts_as_a_failed_reload(serve, model_path, tmp_path):
    daemon = serve(milter=True, model=shutil.copy(model_path, tmp_path / "site.model"))
    (tmp_path / "site.model").write_text("Cut short.")
    assert "error" in control.ask(daemon.state_dir, "reload-model")[0]
    assert daemon.metric("reloads_total", result="failed") == 1
