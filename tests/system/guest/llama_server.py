#!/usr/bin/python3.11 -IB
"""Stands in for llama.cpp's server in a guest, and is as careless as a server can be.

It prints every prompt. Its answer repeats the prompt and the text of the weights that it loaded.
While /tmp/hold exists it keeps the answer back, and says so with /tmp/holding.
"""

import json
import os
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def option(name):
    return sys.argv[sys.argv.index(name) + 1]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply("application/json", json.dumps({"data": [{"id": option("--alias")}]}))

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = asked["messages"][-1]["content"]
        for stream in (sys.stdout, sys.stderr):
            print(prompt, file=stream, flush=True)
        while Path("/tmp/hold").exists():
            Path("/tmp/holding").touch()
            time.sleep(0.1)
        delta = {"role": "assistant", "content": f"{weights}: {prompt}"}
        choice = {"index": 0, "delta": delta, "finish_reason": "stop"}
        chunk = {"object": "chat.completion.chunk", "model": asked["model"], "choices": [choice]}
        self.reply("text/event-stream", f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")

    def reply(self, media_type, text):
        self.send_response(200)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())


signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
weights = Path(option("--model")).read_text().strip()
ThreadingHTTPServer((option("--host"), int(option("--port"))), Handler).serve_forever()
