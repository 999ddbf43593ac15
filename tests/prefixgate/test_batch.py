import asyncio
import json
import sys
from asyncio.subprocess import PIPE

import pytest
from aiohttp import web

from prefixgate.batch.journal import open_journal
from prefixgate.cli import main
from prefixgate.errors import UserError
from router.frontends.batch.lines import scan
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
    def opened():
        return open_journal(source, tmp_path / "out", scan(source).lines, None)

    source = write(tmp_path / "in", [request("a")])
    with pytest.raises(UserError, match="Another batch"), opened() as journal:
        journal.add({"id": "1", "custom_id": "a", "response": {"status_code": 200}})
        opened().__enter__()
    write(source, [request("a", "changed")])
    with pytest.raises(UserError, match="another input"):
        opened().__enter__()


async def exit_status(worker, source, *flags):
    command = ["-m", "prefixgate", "batch", source, "-o", source.with_name("out"), *flags]
    process = await asyncio.create_subprocess_exec(sys.executable, *command, "--worker", worker.url)
    return await process.wait()


def statuses(path):
    return [json.loads(line)["response"]["status_code"] for line in path.read_text().splitlines()]


async def test_failures_spare_an_earlier_output_and_are_sent_again_alone(tmp_path):
    async def picky(request, body):
        bad = "bad" in str(body["messages"])
        return web.json_response({}, status=400) if bad else await worker.answer(request, body)

    def lines(*texts):
        rows = [request(str(n), text, model="gpt-4o") for n, text in enumerate(texts)]
        return write(tmp_path / "in", rows)

    output, partial = tmp_path / "out", tmp_path / "out.partial"
    async with MockWorker(picky) as worker:
        assert await exit_status(worker, lines("a", "bad", "bad"), "--model=mock") == 1
        assert statuses(output) == [200, 400, 400]
        worker.bodies.clear()
        assert await exit_status(worker, lines("a", "b", "c"), "--model=mock") == 0
        assert sorted((b["user"], b["model"]) for b in worker.bodies) == [
            ("1", "mock"),
            ("2", "mock"),
        ]
        assert statuses(output) == [200] * 3
        assert await exit_status(worker, lines("a", "b", "c")) == 1
    assert (statuses(output), statuses(partial)) == ([200] * 3, [404] * 3)
    assert not (tmp_path / "out.journal").exists()


def test_bad_lines_are_named_before_anything_runs(tmp_path, capsys):
    source = write(tmp_path / "in", [request("a"), request("a")])
    assert main(["batch", str(source), "-o", str(tmp_path / "out")]) == 1
    assert "line 2: The custom_id 'a' is also on line 1." in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]
