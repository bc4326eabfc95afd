"""A scripted server with OpenAI's Batch API, which returns rows in reverse order."""

import json
import re
from urllib.parse import parse_qs, urlsplit

from fake_server import Response, completion, failure

from metacog_nbs.models.remote.loopback import Call


class BatchServer:
    """A handler for `fake_server`. `answer(call)` gives a row's text, a `Response`, or None to leave the row out.

    A batch ends at its second poll, unless `paused`. A word counts as a token against `queue_limit`.
    """

    def __init__(self, answer, queue_limit=10**9, ending="completed"):
        self.answer, self.queue_limit, self.ending, self.paused = answer, queue_limit, ending, False
        self.files, self.batches, self.asked, self.most_queued = {}, [], [], 0

    def __call__(self, call):
        url = urlsplit(call.path)
        match call.method, url.path.split("/")[2:]:
            case "POST", ["files"]:
                assert b'name="purpose"\r\n\r\nbatch' in call.data
                return Response({"id": self._file(re.findall(rb'\{"custom_id".*', call.data)), "created_at": 0})
            case "POST", ["batches"]:
                return Response(self._create(call.body))
            case "GET", ["batches"]:
                newest, after = self.batches[::-1], parse_qs(url.query).get("after", [None])[0]
                start = next((i + 1 for i, batch in enumerate(newest) if batch["id"] == after), 0)
                return Response({"data": newest[start : start + 2], "has_more": start + 2 < len(newest)})
            case "GET", ["batches", name]:
                found = [batch for batch in self.batches if batch["id"] == name]
                return Response(self._poll(found[0])) if found else failure(404, "No such batch.")
            case "GET", ["files", name, "content"]:
                return Response(b"\n".join(self.files[name])) if name in self.files else failure(404, "No such file.")
        raise AssertionError(f"not a call of the Batch API: {call.method} {call.path}")

    def _file(self, lines):
        self.files[name := f"file-{len(self.files)}"] = lines
        return name

    def _rows(self, batch):
        return [json.loads(line) for line in self.files[batch["input_file_id"]]]

    def _create(self, body):
        rows = self._rows(body)
        assert len({row["custom_id"] for row in rows}) == len(rows)
        assert {row["url"] for row in rows} == {body["endpoint"]} and body["completion_window"] == "24h"
        tokens = sum(len(Call("", row["body"], {}).text.split()) for row in rows)
        queued = tokens + sum(batch["tokens"] for batch in self.batches if batch["status"] == "in_progress")
        batch = body | {"id": f"batch-{len(self.batches)}", "status": "in_progress", "tokens": tokens, "polls": 0}
        if queued > self.queue_limit:
            errors = {"data": [{"code": "token_limit_exceeded", "message": "The queue is full."}]}
            batch |= {"status": "failed", "errors": errors}
        else:
            self.most_queued = max(self.most_queued, queued)
        self.batches.append(batch)
        return batch

    def _poll(self, batch):
        batch["polls"] += 1
        if batch["status"] == "in_progress" and batch["polls"] > 1 and not self.paused:
            parts = {"output_file_id": [], "error_file_id": []}
            for row in reversed(self._rows(batch)):
                self.asked.append(call := Call(row["url"], row["body"], {}))
                if (said := self.answer(call)) is not None:
                    said = said if isinstance(said, Response) else completion(said)
                    line = {"custom_id": row["custom_id"], "response": {"status_code": said.status, "body": said.body}}
                    parts["output_file_id" if said.status == 200 else "error_file_id"].append(json.dumps(line).encode())
            batch |= {name: self._file(lines) for name, lines in parts.items() if lines} | {"status": self.ending}
        return batch
