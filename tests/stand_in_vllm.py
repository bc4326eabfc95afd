"""Stands in for `vllm serve`: `python stand_in_vllm.py FOLDER serve MODEL ...`.

Every reply is the `tokens` of FOLDER/plan.json. Starts and calls are appended to FOLDER/events.jsonl.
Like the real one it has a worker process, and this one ignores SIGTERM.
"""

import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FOLDER, ARGUMENTS = Path(sys.argv[1]), sys.argv[2:]
LOCK, ANSWERED = threading.Lock(), []


def flag(name):
    return ARGUMENTS[ARGUMENTS.index(name) + 1]


def plan():
    return json.loads((FOLDER / "plan.json").read_text())


def note(**event):
    with (FOLDER / "events.jsonl").open("a") as file:
        file.write(json.dumps(event) + "\n")


def complete(body, plan):
    choice, tokens, text = {"finish_reason": "length", "stop_reason": None}, [], ""
    for token, word in plan["tokens"][: body["max_tokens"]]:
        tokens, text = [*tokens, token], text + word
        ended = [token] if token in body.get("stop_token_ids", []) else [s for s in body.get("stop", []) if s in text]
        if ended:
            choice = {"finish_reason": "stop", "stop_reason": ended[0]}
            break
    asked = {f"token_id:{token}": plan["logprobs"].get(str(token), -30) for token in body.get("logprob_token_ids", [])}
    logprobs = {"token_logprobs": [-1.0 - i for i in range(len(tokens))], "top_logprobs": [asked]}
    return choice | {"token_ids": tokens, "logprobs": logprobs} | plan.get("instead", {})


class Handler(BaseHTTPRequestHandler):
    def answer(self, body, status=200):
        self.send_response_only(status if self.headers["Authorization"][7:] == os.environ["VLLM_API_KEY"] else 401)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        self.answer({"data": [{"id": flag("--served-model-name"), "max_model_len": plan()["context"]}], "version": "0"})

    def do_POST(self):
        body, now = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), plan()
        with LOCK:
            if len(ANSWERED) == now.get("dies_after"):
                print("RuntimeError: The engine is dead.", flush=True)
                os._exit(3)
            ANSWERED.append(note(body=body))
        too_much = len(body["prompt"]) + body["max_tokens"] > now["context"]
        too_many = len(body.get("logprob_token_ids", [])) > 128 or len(body.get("stop", [])) > 4
        if too_much or too_many or now.get("refuses"):
            self.answer({"error": {"message": "Out of range."}}, 400)
        else:
            choice, prompts = complete(body, now), len(body["prompt"]) if isinstance(body["prompt"][0], list) else 1
            written = prompts * body.get("n", 1) * len(choice["token_ids"] or [])
            self.answer({"choices": [choice], "usage": {"completion_tokens": written}})


worker = subprocess.Popen(["sh", "-c", "trap '' TERM; echo; exec sleep 600"], stdout=subprocess.PIPE)
worker.stdout.readline()
note(arguments=ARGUMENTS, pids=[os.getppid(), os.getpid(), worker.pid])
print(plan().get("log", ""), flush=True)
if plan().get("fails"):
    sys.exit(1)
time.sleep(plan().get("loads", 0))
ThreadingHTTPServer.request_queue_size = 256
ThreadingHTTPServer((flag("--host"), int(flag("--port"))), Handler).serve_forever()
