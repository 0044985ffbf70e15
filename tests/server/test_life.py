"""A server's limits, its replicas and its end, and what it refuses to start with."""

import json
import signal
import socket
import sys

import openai
import psutil
import pytest
from server.served import eventually, served

from potluck.cli.app import main
from potluck.inference.serving.messages import Capacity
from potluck.server.routing import Load, page_hashes


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_server_keeps_its_limits_outlives_a_replica_and_finishes_its_requests_on_sigterm(reference):
    limits = ["--max-batch", 2, "--max-queue", 1, "--max-body", "4KiB", "--cache-tokens", 1024, "--chunk", 64]
    with served(reference.folder, "--replicas", "cpu,cpu", *limits, key="secret") as server:
        for wrong in ("", "Bearer wrong", "Basic secret", "Bearer é"):
            assert server.http("/v1/models", Authorization=wrong).status == 401
        assert (
            server.http("/health", Authorization="").status
            == server.http("/metrics", Host="other.test").status
            == 200
        )
        for body in (b" " * 5000, iter([b" " * 5000])):  # The second comes in chunks, with no length.
            assert server.http("/v1/completions", body).status == 413
        with pytest.raises(openai.BadRequestError, match="maximum context length of 1024"):
            server.complete("a", 1024)
        with pytest.raises(openai.BadRequestError, match="--max-queue hold 5"):
            server.complete("a", n=6)

        front, expected = psutil.Process(server.process.pid), reference.text("a", 150, eos_token_id=None)
        replicas = server.replicas()
        for replica in replicas:
            replica.suspend()
        try:
            stream = server.complete("a", 150, n=5, stream=True, extra_body={"ignore_eos": True})
            with pytest.raises(openai.RateLimitError):
                server.complete("a")
            jobs = zip(server.metric("requests_running"), server.metric("requests_waiting"), strict=True)
            assert sorted(map(sum, jobs))[0] >= 1  # Both replicas have some.
            replicas[0].resume()
            first = next(stream)
            replicas[0].kill()
            eventually(lambda: server.metric("replica_up") == [0, 1])
            assert json.loads(server.http("/health").data) == {"status": "degraded", "replicas": 1}
            for process in (front, replicas[1]):
                process.send_signal(signal.SIGTERM)
            eventually(lambda: not any(each.status == "LISTEN" for each in front.net_connections()))
        finally:
            for replica in filter(psutil.Process.is_running, replicas):
                replica.resume()
        choices = [chunk.choices[0] for chunk in (first, *stream)]
        assert ["".join(each.text for each in choices if each.index == i) for i in range(5)] == [expected] * 5
        assert server.process.wait(60) == 0 and not replicas[1].is_running()
        assert "A replica on cpu is lost, and 1 remain" in server.log.read_text()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_texts_of_a_replica_that_hangs_go_on_on_another(reference):
    with served(reference.folder, "--replicas", "cpu,cpu", "--replica-timeout", 10) as server:
        (frozen := server.replicas()[0]).suspend()
        reply = server.complete("a", 20, n=4, extra_body={"ignore_eos": True})
        assert [choice.text for choice in reply.choices] == [reference.text("a", 20, eos_token_id=None)] * 4
        assert server.metric("replica_up") == [0, 1]  # The other has been idle for as long.
        eventually(lambda: not frozen.is_running() or frozen.status() == psutil.STATUS_ZOMBIE)
        log = server.log.read_text()
        assert log.count("is lost") == 1 and "no progress for 10 s (--replica-timeout)" in log


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "Give --api-key, or --no-api-key"),
        (["--api-key", "a b"], "no spaces"),
        (["--allow-origin", "localhost:3000"], "a scheme and a host"),
        (["--max-body", "much"], "not a size"),
        ([], "Give another --host or --port"),
    ],
)
def test_a_mistake_is_said_before_the_model_loads(monkeypatch, capsys, flags, words):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit) as exit:
        port = str(taken.getsockname()[1])
        monkeypatch.setattr(sys, "argv", ["potluck", "serve", "--model", "./none", "--port", port, *flags])
        main()
    assert exit.value.code == 2 and words in capsys.readouterr().err


def test_a_job_is_soonest_done_where_its_prefix_is_cached_the_device_is_fast_and_little_waits():
    usual, chat = Capacity(4096, 4, 8192, 64, 0.02, 0.001), list(range(2000))
    warm, fast = Load(usual, jobs=1), Load(Capacity(4096, 4, 8192, 64, 0.01, 0.001))
    warm.remember(page_hashes(chat[:1900]))
    busy = [Load(usual, unread=500), Load(usual, jobs=4), Load(usual, tokens=20_000)]

    def seconds(load, prompt=chat):
        return load.seconds(page_hashes(prompt), len(prompt), 100)

    assert seconds(warm) < seconds(fast) < seconds(Load(usual)) < min(map(seconds, busy))
    assert seconds(warm, [1, *chat[1:]]) > seconds(Load(usual))
    warm.remember(page_hashes([7] * 8192))
    assert seconds(warm) > seconds(Load(usual))
