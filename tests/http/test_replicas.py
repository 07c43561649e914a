"""Routing and failover, with replicas in this process. test_ray.py runs them on Ray."""

import asyncio
import contextlib
import dataclasses
import random
from collections import Counter

import numpy as np
import pytest

from tests.support import needs, servers
from xpu.core.errors import DeviceError
from xpu.models import Generator
from xpu.server.backend import Chat, Job, Update
from xpu.server.errors import ApiError
from xpu.server.local import ModelNames
from xpu.server.replicas import cluster, placement, routing, settings
from xpu.server.replicas.placement import Resources

NAMES = ModelNames(servers.MODEL, "embedder", "reranker")
PROMPT = list(b"Once upon a time, there was a little replica")


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    needs.module("prometheus_client")
    needs.module("starlette")
    monkeypatch.setattr("xpu.server.replicas.backend._FAILOVER_SECONDS", 0)
    monkeypatch.setattr("xpu.server.replicas.link._RECONNECT_SECONDS", 0.01)
    monkeypatch.setattr("xpu.server.replicas.worker._BATCH_SECONDS", 0)
    monkeypatch.setattr("xpu.server.replicas.worker._REPORTS_PER_STREAM", 5)
    monkeypatch.setattr("xpu.server.replicas.worker.HEARTBEAT_SECONDS", 0.02)


class Mortal:
    """A Replica in this process. `fate` sees each update, and may kill it or raise before that."""

    def __init__(self, backend, fate=None):
        self.backend, self.fate = backend, fate
        self.jobs = []
        self.num_starts = 0
        self.start()

    def start(self):
        from xpu.server.replicas.worker import Worker

        self.worker = Worker(self, "cpu:0", is_gpu=False)
        self.num_starts += 1
        self.is_alive = True

    def __getattr__(self, name):
        return getattr(self.backend, name)

    async def generate(self, job):
        self.jobs.append(job)
        async with contextlib.aclosing(self.backend.generate(job)) as updates:
            async for update in updates:
                parts = [dataclasses.replace(update, tokens=[token]) for token in update.tokens]
                for part in parts or [update]:
                    await asyncio.sleep(0.001)  # A report takes the part before this one.
                    if self.fate and self.fate(job, part):
                        self.is_alive = False
                    if not self.is_alive:
                        return
                    yield part

    def require_alive(self):
        if not self.is_alive:
            raise ConnectionError

    async def open_session(self):
        self.require_alive()
        return (await self.worker.open_session())._replace(process=f"process {self.num_starts}")

    async def send(self, session_id, commands):
        self.require_alive()
        await self.worker.send(session_id, commands)

    async def reports(self, session_id):
        async for report in self.worker.reports(session_id):
            self.require_alive()
            yield report


def front_of(replicas):
    from xpu.server.replicas.backend import ReplicaBackend

    return ReplicaBackend(NAMES, replicas, [asyncio.run(r.open_session()) for r in replicas])


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


async def until(condition):
    while not await condition():
        await asyncio.sleep(0.005)


def job_of(prompt=PROMPT, scores_prompt=False, **options):
    options = {"max_tokens": 8, "temperature": 1.0, "top_logprobs": 2, **options}
    return Job(
        prompt_token_ids=prompt,
        options=options,
        seed=3,
        cache_salt=b"",
        scores_prompt=scores_prompt,
        wants_receipt=True,
    )


async def outcome(backend, job):
    updates = [update async for update in backend.generate(job)]
    scores = [update.prompt_score for update in updates if update.prompt_score]
    return scores, [token for update in updates for token in update.tokens], updates[-1].finish


def dies_after(num_updates):
    remaining = iter(range(num_updates))
    return lambda job, update: next(remaining, None) is None


@pytest.fixture
def local(model, embedder, reranker):
    model.clear_cache()
    return servers.local_backend(model, embedder, reranker)


@pytest.fixture(scope="module")
def other_model(folder, cpu):
    return Generator(folder, device=cpu)


@pytest.fixture
def other(other_model, embedder, reranker):
    other_model.clear_cache()
    return servers.local_backend(other_model, embedder, reranker)


@pytest.mark.parametrize(
    "job",
    [
        job_of(frequency_penalty=1.0),
        job_of(scores_prompt=True),
        job_of(regex="[aé€]{3}"),
        job_of(logit_bias={97: 100.0}, stop=["aaaa"]),
    ],
    ids=["penalty", "scored", "characters of several tokens", "stop string"],
)
def test_a_job_goes_on_from_wherever_its_replica_dies(job, local, other, other_model):
    run(outcome(local, job))
    unbroken = scores, tokens, _ = run(outcome(local, job))  # The first replica has the prefix.
    for num_updates in range(1, len(scores) + len(tokens) + 1):
        other_model.clear_cache()
        first, second = Mortal(local, dies_after(num_updates)), Mortal(other)
        assert run(outcome(front_of([first, second]), job)) == unbroken
        assert [len(moved.resume) for moved in second.jobs] == [num_updates - len(scores)]


def test_a_job_that_kills_replicas_fails_and_spares_the_rest(local):
    replicas = [Mortal(local, lambda job, _: job.seed == 13) for _ in range(3)]
    front = front_of(replicas)

    async def scenario():
        with pytest.raises(ApiError, match="two replicas were lost"):
            await outcome(front, dataclasses.replace(job_of(), seed=13))
        assert await front.is_healthy()
        return await outcome(front, job_of())

    assert run(scenario())[1] == run(outcome(local, job_of()))[1]
    assert [replica.is_alive for replica in replicas] == [False, False, True]


def test_a_failed_device_moves_a_job_and_a_bad_request_does_not(local):
    def fail(job, update):
        raise DeviceError("the device has failed")

    replicas = [Mortal(local, fail), Mortal(local)]
    assert run(outcome(front_of(replicas), job_of()))[1] == run(outcome(local, job_of()))[1]

    replicas = [Mortal(local), Mortal(local)]
    with pytest.raises(ApiError, match="temperature"):
        run(outcome(front_of(replicas), job_of(temperature=-1.0)))
    assert [len(replica.jobs) for replica in replicas] == [1, 0]


def test_a_silent_replica_is_left(local, monkeypatch):
    class Silent(Mortal):
        async def reports(self, session_id):
            yield await asyncio.Future()

    monkeypatch.setattr("xpu.server.replicas.link._SILENCE_SECONDS", 0.5)
    front = front_of([Silent(local), Mortal(local)])
    assert run(front.tokenize("prompt", "ab", False)) == [97, 98]


def test_a_lone_replica_is_awaited_and_its_totals_are_kept(local, other, monkeypatch):
    replica = Mortal(local, dies_after(3))
    front = front_of([replica])

    async def is_down():
        return not await front.is_healthy()

    async def scenario():
        running = asyncio.create_task(outcome(front, job_of()))
        await until(is_down)
        lost = await front.stats()
        assert lost.total_pages == 0
        replica.backend, replica.fate = other, None
        replica.start()
        _, tokens, _ = await running
        total = lost.output_tokens + (await other.stats()).output_tokens
        assert (await front.stats()).output_tokens == total

        replica.is_alive = False
        await until(is_down)
        monkeypatch.setattr("xpu.server.replicas.backend._REPLACEMENT_SECONDS", 0.05)
        with pytest.raises(ApiError, match="no replica is running"):
            await outcome(front, job_of())
        return tokens

    assert run(scenario()) == run(outcome(local, job_of()))[1]


def test_another_fingerprint_is_refused_at_the_start_and_later(local, other, caplog):
    card = other.catalog.embedder._replace(fingerprint="changed")
    other.catalog = other.catalog._replace(embedder=card)
    with pytest.raises(ValueError, match=r"embedder has the fingerprint .* changed on replica 1"):
        front_of([Mortal(local), Mortal(other)])

    replica = Mortal(local)
    front = front_of([replica])
    replica.backend = other
    replica.start()

    async def is_refused():
        return not await front.is_healthy() and "another fingerprint" in caplog.text

    run(until(is_refused))


def test_the_smallest_context_holds_for_all(local, other):
    card = other.catalog.generator._replace(max_model_len=32)
    other.catalog = other.catalog._replace(generator=card)
    assert front_of([Mortal(local), Mortal(other)]).catalog == other.catalog


def test_a_message_carries_many_jobs(local):
    class Counting(Mortal):
        sizes = ()

        async def generate(self, job):
            yield Update([], finish=finish)

        async def send(self, session_id, commands):
            self.sizes += (len(commands),)
            await super().send(session_id, commands)

    finish = run(outcome(local, job_of()))[2]
    replica = Counting(local)
    front = front_of([replica])

    async def scenario():
        return await asyncio.gather(*(outcome(front, job_of()) for _ in range(50)))

    assert run(scenario()) == [([], [], finish)] * 50
    assert len(replica.sizes) == 1


def test_what_cannot_be_pickled_fails_alone(local):
    nested = []
    for _ in range(500_000):  # From Python 3.14 on, only the stack's size limits the depth.
        nested = [nested]
    front = front_of([Mortal(local)])

    async def scenario():
        deep = front.tokenize("messages", Chat([], {"nested": nested}))
        return await asyncio.gather(deep, front.tokenize("x", "a", False), return_exceptions=True)

    refusal, token_ids = run(scenario())
    assert (refusal.status, token_ids) == (400, [97])


def test_every_endpoint_answers_as_without_replicas(client, local, other):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "seed": 1, "n": 5}
    bodies = {
        "/v1/chat/completions": chat,
        "/v1/completions": {"prompt": [1, 2], "max_tokens": 3, "seed": 1, "echo": True},
        "/v1/embeddings": {"input": ["a", "b"]},
        "/v1/rerank": {"query": "a", "documents": ["b", "c"]},
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [97, 98]},
    }
    volatile = {"id": None, "created": None, "usage": None}
    with servers.running(front_of([Mortal(local), Mortal(other)])) as front:
        for path, body in bodies.items():
            assert front.post(path, **body) | volatile == client.post(path, **body) | volatile
        bad = "/v1/completions", {"prompt": [10**6]}
        assert front.call(*bad).error == client.call(*bad).error
        assert front.metric('xpu_replica_up{replica="1"}') == 1


def test_a_client_that_leaves_cancels_its_job(local, model, slow_steps):
    before = model.stats().output_tokens
    body = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "stream": True}
    with servers.running(front_of([Mortal(local)])) as front:
        with front.begin("/v1/completions", body) as connection:
            assert connection.recv(1)
            servers.wait_for(lambda: front.metric("xpu_num_requests_running"))
        front.wait_until_idle()
        assert front.metric('xpu_replica_calls{replica="0"}') == 0
    assert model.stats().output_tokens - before < 200


def route(loads, prompt, salt=b""):
    index = routing.choose(loads, routing.prefix_hashes(salt, prompt))
    loads[index].num_calls += 1
    return index


@pytest.mark.parametrize("system_length", [0, 2000])
def test_conversations_stay_and_spread(system_length):
    generator = np.random.default_rng(0)

    def text(length):
        return generator.integers(1000, size=length).tolist()

    loads = [routing.Load(is_gpu=False) for _ in range(4)]
    system = text(system_length)
    prompts = [system + text(200) for _ in range(64)]
    homes = [route(loads, prompt) for prompt in prompts]
    assert max(Counter(homes).values()) <= 18
    for index in random.Random(0).choices(range(64), k=200):
        loads[homes[index]].num_calls -= 1
        prompts[index] += text(100)
        assert route(loads, prompts[index]) == homes[index]


def test_a_busy_conversation_spills_over():
    loads = [routing.Load(is_gpu=False) for _ in range(3)]
    assert [route(loads, PROMPT) for _ in range(4)] == [0, 0, 0, 1]
    for _ in range(26):
        route(loads, PROMPT)
    assert [load.num_calls for load in loads] == [10, 10, 10]


def test_another_salt_has_no_affinity():
    loads = [routing.Load(is_gpu=False) for _ in range(2)]
    assert [route(loads, PROMPT, salt) for salt in (b"a", b"b", b"b", b"a")] == [0, 1, 1, 0]


def test_a_gpu_gets_most_of_the_work():
    loads = [routing.Load(is_gpu=False), routing.Load(is_gpu=True)]
    assert Counter(route(loads, [index] * 20) for index in range(34)) == {0: 2, 1: 32}


@pytest.mark.parametrize(
    ("count", "kind", "machines", "free", "expected"),
    [
        (2, None, [(16, 0)], (16, 0), [(8, 0)] * 2),
        (3, None, [(2, 0)], (2, 0), [(0.5, 0)] * 3),
        (3, None, [(8, 0), (8, 0)], (16, 0), [(4, 0)] * 3),
        (2, None, [(16, 0)], (6, 0), [(3, 0)] * 2),
        (3, None, [(9, 1)], (9, 1), [(0, 1), (4, 0), (4, 0)]),
        (2, "cuda", [(8, 4)], (8, 3), [(0, 1)] * 2),
        (2, "cpu", [(8, 4)], (8, 4), [(4, 0)] * 2),
    ],
)
def test_placement(count, kind, machines, free, expected):
    machines = [Resources(*machine) for machine in machines]
    assert placement.place(count, kind, machines, Resources(*free)) == expected


def test_bad_options_are_refused_before_ray_starts():
    machine = Resources(cores=2, gpus=1)
    with pytest.raises(ValueError, match="has 1 free GPUs"):
        placement.place(2, "cuda", [machine], machine)
    with pytest.raises(ValueError, match="lower --replicas"):
        placement.place(100, None, [machine], machine)
    with pytest.raises(ValueError, match="--device is 'cuda:1'"):
        placement.check_device("cuda:1")
    for address in "local", "", "ray://127.0.0.1:10001":
        with pytest.raises(ValueError, match="HOST:PORT"):
            cluster.check_address(address)


def test_a_commit_is_pinned_once(folder, tmp_path, monkeypatch):
    commit = "c" * 40
    repository = tmp_path / "models--owner--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (repository / "snapshots").mkdir()
    (repository / "snapshots" / commit).symlink_to(folder)
    needs.module("huggingface_hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    pinned = settings.pin_settings(ModelNames("owner/model"), 8, "cpu", None)
    assert pinned.revisions == {"owner/model": commit}

    from xpu.server.loading import load_backend

    (repository / "refs" / "main").write_text("d" * 40)
    backend = load_backend(pinned.sources, device="cpu", revisions=pinned.revisions)
    assert run(outcome(backend, job_of()))[2].receipt["revision"] == commit
