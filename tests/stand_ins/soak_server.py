"""Stands in for `sglang.launch_server` in a soak. `FAULT` names the one thing it gets wrong."""

import json
import os
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULT = os.environ["FAULT"]
PAGE, MIB = 256, 1 << 20


def flag(name):
    return int(sys.argv[sys.argv.index(name) + 1])


def log(line):
    os.write(1, f"{line}\n".encode())


class Engine:
    def __init__(self):
        self.lock, self.aborts, self.an_abort = threading.Lock(), set(), threading.Event()
        self.prefixes, self.readings, self.ballast = set(), 0, b""
        self.compiles = Counter() if FAULT == "deaf listener" else Counter(["sglang_wavefill.k.a"])

    def shows(self, fault):
        """Only after the warm-up, which ends with the second reading."""
        return fault == FAULT and self.readings >= 2

    def generate(self, prompt, body):
        room = flag("--context-length") - len(prompt)
        tokens = body["sampling_params"]["max_new_tokens"]
        assert tokens <= room and room > 6
        tokens, ending = min(tokens, room - 2), {"type": "length"}
        if "rid" in body and self.readings >= 2:  # Or all could be answered before any abort came.
            self.an_abort.wait(1)
        if body.get("rid") in self.aborts and not self.shows("no abort"):
            tokens, ending = 2, {"type": "abort", "status_code": None}
        if tokens == 1 and self.shows("own abort"):
            ending = {"type": "abort"}
        if tokens == 300 and self.shows("short answer"):
            tokens = 299
        with self.lock:
            cached = PAGE * (len(prompt) > PAGE and tuple(prompt[:PAGE]) in self.prefixes)
            self.prefixes.add(tuple(prompt[:PAGE]))
        needs_a_page = len(prompt) > PAGE and 0 < -len(prompt) % PAGE < tokens
        value = -1.0
        if self.shows("null") or (FAULT == "NaN in warm-up" and self.readings == 1):
            value = None if FAULT == "null" else float("nan")
        logged = 0 if tokens == 1 and self.shows("no logprobs") else tokens
        return {
            "finish_reason": ending,
            "prompt_tokens": len(prompt) + self.miscount(prompt, tokens == room - 2),
            "completion_tokens": tokens,
            "cached_tokens": 0 if self.shows("no cache") else cached,
            "num_retractions": int(needs_a_page and not self.shows("no retraction")),
            "output_token_logprobs": [[value, 5, None]] * logged if body.get("rid") else [],
        }

    def miscount(self, prompt, at_limit):
        padded = len(prompt) == 1 and self.shows("padded prompt")
        return padded - (at_limit and self.shows("truncated prompt"))

    def info(self):
        self.readings += 1
        self.an_abort.clear()
        late = self.readings > 2
        most, graph = flag("--max-running-requests"), 64
        if late:
            self.compiles["sglang.kernels.alloc"] += 1
            if FAULT == "our compile":
                self.compiles["sglang_wavefill.k.a"] += 1
            if FAULT == "http_rss" and not self.ballast:
                self.ballast = b"x" * 32 * MIB
            if FAULT == "traceback":
                log("Traceback (most recent call last):")
        elif FAULT == "fallback":
            log("wavefill: keeping the stock indexer: a hook is missing")
        for batch, fault in ((graph, "no replay"), (most, "small batches")):
            if not (late and fault == FAULT):
                log(f"Decode batch, #running-req: {batch}, cuda graph: {batch <= graph}, gen")

        overlap = (os.environ["SGLANG_OPT_USE_MULTI_STREAM_OVERLAP"] == "1") != (FAULT == "overlap")
        gauges = {"compiles": self.compiles, "multi_stream_calls": 8 * overlap}
        for name in ("allocated", "reserved", "scheduler_rss"):
            # All grow in the warm-up, which is allowed.
            gauges[name] = 300 * MIB * (self.readings if name == FAULT else min(self.readings, 2))
        usage = {"gauges": gauges} if "gauge" in os.environ["BENCH_SHIM"] else {}
        state = {"memory_usage": usage, "wavefill": {"ranks": [self.status([graph, most])]}}
        return {"internal_states": [state]}

    def status(self, batches):
        numbers = {"nsplit": 1, "target_ctas": 1, "waves": 1, "utilization": 1, "summary": ""}
        plan = [
            {"layer": layer, "route": "stock" if f"{layer} routed" == FAULT else "ours", **numbers}
            for layer in ("swa", "c4", "indexer")[: 3 - (FAULT == "no indexer")]
        ]
        plans = dict.fromkeys(batches[: 2 - (FAULT == "graphs only")], plan)
        return {"state": "stock" if self.shows("stock rank") else "active", "plans": plans}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(engine.info())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/abort_request":
            engine.aborts.add(body["rid"])
            engine.an_abort.set()
            self.reply({})
        elif "rid" not in body:
            self.reply([{"meta_info": engine.generate(each, body)} for each in body["input_ids"]])
        elif engine.shows("crash"):
            os._exit(1)
        elif engine.shows("hang"):
            threading.Event().wait()
        else:
            meta = engine.generate(body["input_ids"], body)
            refused = engine.shows("status 500") and meta["completion_tokens"] == 1
            self.reply({"meta_info": meta}, 500 if refused else 200)

    def reply(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


engine = Engine()
ThreadingHTTPServer.request_queue_size = 256
server = ThreadingHTTPServer(("127.0.0.1", flag("--port")), Handler)
log("shim: seed\nshim: pad\nwavefill active: stand-in\nUvicorn running\nfired up")
server.serve_forever()
