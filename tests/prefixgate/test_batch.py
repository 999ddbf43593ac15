import asyncio
import json
import sys
from asyncio.subprocess import PIPE

import pytest

from prefixgate.batch.journal import open_journal
from prefixgate.cli import main
from prefixgate.errors import UserError
from tests.batches import request, write
from tests.mocks import MockWorker


async def test_after_a_kill_every_request_has_exactly_one_result(tmp_path):
    names = [str(n) for n in range(20)]
    source, output = write(tmp_path / "in", map(request, names)), tmp_path / "out"
    journal = tmp_path / "out.journal"

    async def answer_half(request, body):
        await asyncio.sleep(60 * (int(body["user"]) % 2))
        return await worker.answer(request, body)

    async with MockWorker(answer_half) as worker, asyncio.timeout(60):
        command = ["-m", "prefixgate", "batch", source, "-o", output, "--worker", worker.url]
        process = await asyncio.create_subprocess_exec(sys.executable, *command)
        try:
            while not journal.exists() or journal.read_text().count("\n") < 11:
                assert process.returncode is None
                await asyncio.sleep(0.02)
        finally:
            process.kill()
            await process.wait()
        journal.write_text(journal.read_text() + '{"id": "cut sh')
        worker.behaviour = None
        process = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=PIPE)
        summary, _ = await process.communicate()

    assert b"0 failed, 10 from an earlier run" in summary
    assert [json.loads(line)["custom_id"] for line in output.read_text().splitlines()] == names
    assert sum(body["user"] == "0" for body in worker.bodies) == 1
    assert not journal.exists()


def test_a_journal_is_tied_to_its_input_and_to_one_process(tmp_path):
    source, output = write(tmp_path / "in", [request("a")]), tmp_path / "out"
    with pytest.raises(UserError, match="Another batch"), open_journal(source, output) as journal:
        journal.add({"custom_id": "a", "response": {"status_code": 200}})
        open_journal(source, output).__enter__()
    write(source, [request("a", "changed")])
    with pytest.raises(UserError, match="another input"):
        open_journal(source, output).__enter__()


def test_bad_lines_are_named_before_anything_runs(tmp_path, capsys):
    source = write(tmp_path / "in", [request("a"), request("a")])
    assert main(["batch", str(source), "-o", str(tmp_path / "out")]) == 1
    assert "line 2: The custom_id 'a' is also on line 1." in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]
