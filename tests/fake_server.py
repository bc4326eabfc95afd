"""A scripted OpenAI-compatible server on loopback.

with fake_server(lambda call: "The answer is 4.") as server:
    load_model("openai:toy", base_url=server.url).generate(["2 + 2?"])
server.calls  # each has .path, .body, .headers and .text
"""

from contextlib import contextmanager
from dataclasses import dataclass, field

from metacog_nbs.models.remote.loopback import Call, Response, completion, scripted_server

__all__ = ["HANG_UP", "Response", "completion", "failure", "fake_server"]

HANG_UP = Response(b"", status=0)


@dataclass
class Server:
    url: str = ""
    calls: list[Call] = field(default_factory=list)


def failure(status, message="It failed.", headers=None, **fields):
    """An error in OpenAI's form. `fields` are its type, code and param."""
    return Response({"error": {"message": message, **fields}}, status, headers or {})


def _response(call, result):
    if isinstance(result, Response):
        return result
    if isinstance(result, list):
        return Response({"data": [{"index": i, "embedding": vector} for i, vector in enumerate(result)]})
    if "prompt" in call.body:
        return Response(completion(result).body | {"choices": [{"text": result, "finish_reason": "stop"}]})
    return completion(result)


@contextmanager
def fake_server(handler):
    """Serve `handler(call)`, which returns a reply's text, a list of embeddings or a `Response`.

    Calls are handled in threads. An exception in the handler is raised when the block ends.
    """
    server, faults = Server(), []

    def script(call):
        server.calls.append(call)
        try:
            return _response(call, handler(call))
        except Exception as error:
            faults.append(error)
            return failure(400, "The test's handler raised.")

    with scripted_server(script) as server.url:
        try:
            yield server
        finally:
            if faults:
                raise faults[0]
