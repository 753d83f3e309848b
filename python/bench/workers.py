"""A process for each allocator, so that the allocators can take turns at one piece of work."""

import importlib
import json
import os
import subprocess
import sys
from typing import Any

ALLOCATORS = ["default", "expandable", "pagewell"]
MIB = 1 << 20


class Worker:
    """Calls the functions of a module in a process that has PyTorch on one allocator."""

    def __init__(self, allocator: str, module: str, config: dict[str, Any] | None = None) -> None:
        command = [sys.executable, __file__, allocator, module, json.dumps(config)]
        self.process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def send(self, function: str, *arguments: Any) -> None:
        print(json.dumps([function, *arguments]), file=self.process.stdin, flush=True)

    def receive(self) -> Any:
        return json.loads(self.process.stdout.readline())

    def call(self, function: str, *arguments: Any) -> Any:
        self.send(function, *arguments)
        return self.receive()


def call_at_once(workers: list[Worker], function: str, *arguments: Any) -> list[Any]:
    """For work that is not timed."""
    for worker in workers:
        worker.send(function, *arguments)
    return [worker.receive() for worker in workers]


def call_in_turn(workers: list[Worker], rounds: int, function: str, *arguments: Any) -> list[Any]:
    """Each worker's answers. Each round starts with the next worker, so that none is favoured."""
    answers: list[list[Any]] = [[] for _ in workers]
    for first in range(rounds):
        for at in range(first, first + len(workers)):
            answers[at % len(workers)].append(workers[at % len(workers)].call(function, *arguments))
    return answers


def serve(allocator: str, name: str, config: str) -> None:
    """Answers each request on standard input with one line of JSON."""
    if allocator == "expandable":
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if allocator == "pagewell":
        import pagewell

        pagewell.torch.install(json.loads(config))
    answers, sys.stdout = sys.stdout, sys.stderr
    module = importlib.import_module(name)
    for function, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(module, function)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
