"""A server that speaks an engine's protocol, at a known speed and with the faults that it is told.

A token takes `--stock-ms` or `--wavefill-ms`. Under `/BACKEND/MS/` it is that backend at that pace.
`--fault` spoils the wavefill arm. `--record` is a file to which each start adds a line.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from aiohttp import web

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int)
parser.add_argument("--vllm", action="store_true")
parser.add_argument("--attention-backend", "-ac.backend", default="")
parser.add_argument("--decode-attention-backend")
parser.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY"))
parser.add_argument("--disaggregation-mode")
parser.add_argument("--disaggregation-transfer-backend")
parser.add_argument("--stock-ms", type=float, default=2)
parser.add_argument("--wavefill-ms", type=float, default=2)
parser.add_argument("--paces", type=float, nargs="+", default=[1], help="a factor for each start")
parser.add_argument("--fault", default="")
parser.add_argument("--fault-after", type=int, default=0, help="so many long streamed requests")
parser.add_argument("--worker", choices=("plain", "stubborn"), help="a child that holds on")
parser.add_argument("--record", type=Path)
parser.add_argument("--model-path", default="org/model")
parser.add_argument("--refuse", nargs=2, metavar=("KIND", "NUMBER"), help="or `all` as NUMBER")
parser.add_argument("--ignored", action="append")
args = parser.parse_args()
if args.vllm and args.decode_attention_backend:
    parser.error("unrecognized arguments: --decode-attention-backend")
OURS = "wavefill" in (args.attention_backend, args.decode_attention_backend)
TARGET = os.environ.get("SGLANG_WAVEFILL_TARGET_CTAS", "auto")
WARM_UP_TOKENS = 8
state = {"timed": 0, "running": 0, "decoded": 0, "answered": 0, "pace": 1.0, "seen": set()}
asked = Counter()


def is_ours(request):
    return request.match_info.get("backend", "wavefill" * OURS) == "wavefill"


def fault(request):
    return args.fault if is_ours(request) and state["timed"] >= args.fault_after else ""


def replica(request):
    if is_ours(request) and fault(request) != "unloaded":
        plan = {"layer": "c4", "route": "ours", "nsplit": 2, "target_ctas": 8, "waves": 1}
        plan |= {"utilization": 0.5, "summary": "c4 NSPLIT=2"}
        rank = {"state": "active", "detail": "a stand-in", "host": "here", "pid": 1, "gpu": "none"}
        rank["settings"] = {"target_ctas": None if TARGET == "auto" else int(TARGET)}
        rank["plans"] = {64: [plan | {"route": "stock" if fault(request) == "routed" else "ours"}]}
        if fault(request) == "routed-here":
            rank["plans"] = {64: [plan | {"route": "stock"}], 256: [plan]}
        other = {
            "silent": {},
            "fallback": {"state": "stock", "detail": "a decode call cannot be served"},
        }.get(fault(request), rank)
        ranks = [rank, other | {"rank": 1}]
        if fault(request) == "idle":
            ranks = [{"state": "idle", "detail": "a prefill server does not decode"}]
        return {"format_version": 1 + (fault(request) == "later"), "ranks": ranks}
    return None


async def server_info(request):
    scheduler = {"last_gen_throughput": state["decoded"]}
    scheduler |= {"wavefill": replica(request)} if replica(request) else {}
    info = {"version": "0.5.17", "model_path": args.model_path, "internal_states": [scheduler]}
    info |= {name: value for name, value in vars(args).items() if "disaggregation" in name}
    return web.json_response({"workers": []} if fault(request) == "router" else info)


async def vllm_status(request):
    if not replica(request):
        raise web.HTTPNotFound()
    return web.json_response({"format_version": 1, "replicas": [replica(request)]})


def answering(record):
    async def answer(_):
        return web.json_response(record)

    return answer


def log_probabilities(request, prompt, tokens):
    """Fixed by the prompt, but for rounding noise and any fault."""
    fixed, noise = random.Random(str(prompt)), {"wrong": 0.5}.get(fault(request), 0.01)
    scale = 0.0 if args.fault == "flat" else 1.0
    steps = [
        [[scale * (-fixed.uniform(0, 5) + random.gauss(0, noise)), t, None] for t in range(20)]
        for _ in range(tokens)
    ]
    state["answered"] += 1
    if fault(request) == "garbage" and state["answered"] % 16 == 0:
        for top in steps[1:]:
            top[:] = [[value, token + 20, None] for value, token, _ in top]
    if fault(request) == "unrelated" and state["answered"] % 16:
        steps = [[[value, token + 20, None] for value, token, _ in top] for top in steps]
    if fault(request) == "nan":
        steps[-1][0][0] = None
    return {"output_token_logprobs": [top[0] for top in steps], "output_top_logprobs": steps}


async def generate(request):
    body = await request.json()
    prompt, tokens = (
        body.get("input_ids") or body["text"],
        body["sampling_params"]["max_new_tokens"],
    )
    if args.disaggregation_transfer_backend == "fake" and "bootstrap_host" not in body:
        os._exit(4)  # As SGLang 0.5.17 does.
    cached = len(prompt) * (str(prompt) in state["seen"])
    state["seen"].add(str(prompt))
    state["decoded"] += tokens
    meta = {"prompt_tokens": len(prompt), "cached_tokens": cached, "finish_reason": None}
    done = meta | {"completion_tokens": tokens, "finish_reason": {"type": "length"}}
    if not body.get("stream"):
        extra = log_probabilities(request, prompt, tokens) if body.get("return_logprob") else {}
        return web.json_response({"meta_info": done | extra})
    events = [meta | {"completion_tokens": token} for token in range(1, tokens)]
    return await stream(request, [{"meta_info": each} for each in (*events, done)])


async def complete(request):
    body = await request.json()
    prompt, tokens = body["prompt"], body["max_tokens"]
    events = [
        {
            "choices": [{"text": "", "finish_reason": "length" if token == tokens else None}],
            "usage": {"prompt_tokens": len(prompt), "completion_tokens": token},
        }
        for token in range(1, tokens + 1)
    ]
    if not body.get("stream"):
        return web.json_response(events[-1])
    if body.get("logprobs"):
        steps = log_probabilities(request, prompt, tokens)["output_top_logprobs"]
        for event, step in zip(events, steps, strict=True):
            top = {f"token_id:{token}": value for value, token, _ in step}
            event["choices"][0]["logprobs"] = {"tokens": [*top][:1], "top_logprobs": [top]}
    closing = [events[-1] | {"choices": []}]
    return await stream(request, events, closing, timed=not body.get("logprobs"))


async def stream(request, events, closing=(), timed=True):
    started, tokens = time.perf_counter(), len(events)
    timed &= tokens != WARM_UP_TOKENS
    trouble = fault(request) if timed else ""
    state["timed"] += timed
    state["running"] += 1
    number = state["timed"]
    ms = float(request.match_info.get("ms", args.wavefill_ms if OURS else args.stock_ms))
    ms *= timed * state["pace"] * (int(TARGET) / 256 if OURS and TARGET != "auto" else 1)
    response = web.StreamResponse()
    await response.prepare(request)
    for token, event in enumerate(events, 1):
        crowd = state["running"] ** 2 if trouble == "falls" else 1
        await asyncio.sleep(started + token * crowd * ms / 1e3 - time.perf_counter())
        if trouble == "crash" and args.vllm:
            print("(EngineCore pid=2) ERROR 12-29 10:00:00 [core.py:9] RuntimeError: a bad access")
            print("(APIServer pid=1) INFO shutting down\n" * 20)
            print("(APIServer pid=1) EngineDeadError: see above for the root cause", flush=True)
            os._exit(0)
        if trouble == "crash":
            print("RuntimeError: an illegal memory access, with --api-key hunter2")
            print("Waiting for core dumps\n" * 20, flush=True)
            os._exit(3)
        if trouble == "hang":
            print("hanging", flush=True)
            await asyncio.sleep(600)
        if trouble == "errors" and token == tokens and number % 2:
            event, closing = {"error": {"message": "out of memory, hunter2"}}, ()
        await response.write(f"data: {json.dumps(event)}\n\n".encode())
    state["running"] -= 1
    for event in closing:
        await response.write(f"data: {json.dumps(event)}\n\n".encode())
    await response.write(b"data: [DONE]\n\n")
    return response


@web.middleware
async def authorise(request, handler):
    needs_key = args.api_key and (
        "/v1" in request.path if args.vllm else "health" not in request.path
    )
    if needs_key and request.headers.get("Authorization") != f"Bearer {args.api_key}":
        raise web.HTTPUnauthorized()
    return await handler(request)


@web.middleware
async def refuse(request, handler):
    """Answers 503 to the wavefill arm's request of one kind that has the given number."""
    body = await request.json() if request.can_read_body else {}
    tokens = body.get("sampling_params", {}).get("max_new_tokens")
    kind = "steps" if body.get("return_logprob") else "timed" if body else "status"
    kind = "warm-up" if tokens == WARM_UP_TOKENS else kind
    if is_ours(request) and args.refuse and args.refuse[0] == kind:
        asked[kind] += 1
        if args.refuse[1] in ("all", str(asked[kind])):
            raise web.HTTPServiceUnavailable(text="no upstream for Bearer hunter2")
    return await handler(request)


def main():
    pids = [os.getpid()]
    if args.worker:  # Like a scheduler that outlives its launcher, and in a session of its own.
        trap = "trap '' TERM; " * (args.worker == "stubborn")
        pids.append(
            subprocess.Popen(["sh", "-c", f"{trap}exec sleep 600"], start_new_session=True).pid
        )
    if args.record:
        earlier = len(args.record.read_text().splitlines()) if args.record.exists() else 0
        state["pace"] = args.paces[earlier % len(args.paces)]
        start = {"ours": OURS, "target": TARGET, "pids": pids, "words": sys.argv[1:]}
        start["backend"] = args.attention_backend
        with args.record.open("a") as record:
            print(json.dumps(start), file=record)
    if OURS and args.fault == "dead":
        sys.exit("wavefill: SGLANG_WAVEFILL_STRICT forbids keeping stock")
    if args.fault == "slow-start":
        time.sleep(600)
    app = web.Application(middlewares=[authorise, refuse])
    pages = {"/server_info": server_info, "/health_generate": server_info}
    if args.vllm:
        model = {"id": "alias", "root": args.model_path, "owned_by": "vllm"}
        pages = {
            "/server_info": answering({"vllm_config": "as in development mode"}),
            "/version": answering({"version": "0.26.0"}),
            "/v1/models": answering({"data": [model]}),
            "/v1/wavefill": vllm_status,
        }
    load, handler = ("/v1/completions", complete) if args.vllm else ("/generate", generate)
    for prefix in ("", "/{backend}/{ms}"):
        app.add_routes(web.get(prefix + path, page) for path, page in pages.items())
        app.router.add_post(prefix + load, handler)
    web.run_app(app, host="127.0.0.1", port=args.port, shutdown_timeout=0.1, backlog=1_024)


main()
