"""A server for `measure` whose tokens are a text's bytes, and whose faults a test chooses."""

import http.server
import json
import threading

import pytest

from pytest_vllm_guard.cli import main
from pytest_vllm_guard.live.measure import traffic
from pytest_vllm_guard.report.record import RunRecord

SMALL = ["--concurrency=1,2", "--input-tokens=8", "--output-tokens=3"]
ITS_STAGES = ["--only=shapes", "--only=answers", "--only=speed"]
"""`small_front_end` is the server for the other stage."""
BLOCK = 16


class Scripted(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder, host="127.0.0.1", tls=None):
        super().__init__((host, 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://{host}:{self.server_port}"
        self.folder, self.ending = folder, threading.Event()
        self.requests, self.posts, self.keys, self.salts = [], [], set(), {}
        self.context, self.root, self.health, self.key = 200, "/models/m", 200, None
        self.hits, self.caches, self.says_it_caches, self.has_metrics = 0, True, True, True
        self.trouble = lambda asked, number: None
        self.change = lambda choice, asked, is_a_whole_hit: None
        self.figures, self.engines = dict, 1
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.ending.set()
        self.shutdown()
        self.server_close()

    def measure(self, *words, status=0):
        self.path = self.folder / f"{len(list(self.folder.iterdir()))}.json"
        words = [f"{self.url}/v1", f"--json={self.path}", *SMALL, *map(str, words)]
        words += ITS_STAGES * (not any(each.startswith("--only") for each in words))
        assert main(["measure", *words]) == status
        return RunRecord.read(self.path) if status != 2 else None

    def metrics(self):
        figures = {
            "num_requests_running": 0,
            **{f'num_requests_running{{engine="{each}"}}': 0 for each in range(1, self.engines)},
            "request_success_total": len(self.requests),
            "prefix_cache_hits_total": self.hits,
            f'cache_config_info{{block_size="{BLOCK}",'
            f'enable_prefix_caching="{self.says_it_caches}"}}': 1,
        } | self.figures()
        return "".join(f"vllm:{name} {value}\n" for name, value in figures.items())


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def do_GET(self):
        it = self.server
        it.keys.add(key := self.headers["Authorization"])
        if self.path == "/v1/models" and it.key and key != f"Bearer {it.key}":
            return self.reply("", 401)
        if self.path == "/metrics":
            return self.reply(it.metrics() * it.has_metrics)
        answers = {
            "/v1/models": {"data": [{"id": "m", "root": it.root, "max_model_len": it.context}]},
            "/version": {"version": "1.0"},
        }
        return self.reply(answers.get(self.path, ""), it.health if "health" in self.path else 200)

    def do_POST(self):
        it, asked = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        it.posts.append(self.path)
        if self.path == "/tokenize":
            return self.reply({"tokens": list(str(asked.get("prompt") or asked).encode())})
        it.requests.append(asked)
        if trouble := it.trouble(asked, len(it.requests)):
            return it.ending.wait(60) if trouble == "hang" else self.reply(*trouble)
        count, prompt = asked["max_tokens"], asked.get("prompt", "")
        engine = int(self.headers["X-data-parallel-rank"] or len(it.requests) % it.engines)
        earlier = it.salts.setdefault((engine, asked["cache_salt"]), [])
        is_a_whole_hit = prompt in earlier
        if earlier and it.caches:
            it.hits += len(prompt) // (1 if is_a_whole_hit else 2) // BLOCK * BLOCK
        earlier.append(prompt)

        def choice_of(tokens):
            likeliest = [{"a": -1, "b": -2, "c": -3, "d": -4, "e": -5} for _ in range(tokens)]
            logprobs = {"tokens": ["a"] * tokens, "top_logprobs": likeliest}
            choice = {"text": " a" * tokens, "logprobs": logprobs}
            if "prompt_logprobs" in asked:
                choice["prompt_logprobs"] = [{str(each): {"logprob": -1}} for each in prompt]
            it.change(choice, asked, is_a_whole_hit)
            return choice

        usage = {"completion_tokens": count}
        if not asked.get("stream"):
            return self.reply({"choices": [choice_of(count)], "usage": usage})
        events = [{"choices": [choice_of(1)]}] * count + [{"choices": [], "usage": usage}]
        return self.reply("".join(f"data: {json.dumps(e)}\n\n" for e in events) + "data: [DONE]")


def said(verdict):
    causes = (cause.text for section in verdict.sections for cause in section.causes)
    return verdict.status, " ".join([*causes, *verdict.gaps])


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(traffic, "_SECONDS_APART", 0)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with Scripted(tmp_path) as it:
        yield it
