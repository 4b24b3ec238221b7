"""The child process of a Python target: it loads the target and serves it over the runner protocol.

It is told the target's name and the user's declarations, never the seed or an expected answer.
"""

from __future__ import annotations

import dataclasses
import faulthandler
import functools
import json
import sys
from typing import Any

from tilewise._errors import UsageError
from tilewise.conformance.running.allocator import keep_freed_memory
from tilewise.conformance.running.protocol import OPERATIONS, STEP
from tilewise.conformance.running.serving import Server
from tilewise.conformance.running.threads import one_blas_thread
from tilewise.conformance.targets.base import Results, Target
from tilewise.conformance.targets.names import open_target
from tilewise.reference.io import wire


def compute(target: Target, operation: str, tensors: Results, numbers: dict[str, Any]) -> Results:
    if operation == STEP:
        others = {name.removeprefix(f"{STEP}."): x for name, x in tensors.items() if name.startswith(f"{STEP}.")}
        return target.step(wire.join_call(tensors, numbers), {n: x if x.ndim else x.item() for n, x in others.items()})
    match operation:
        case "merge":
            return target.merge(**tensors)
        case "merge_block":
            return target.merge_block(**tensors)
        case "attention_backward":
            return target.backward(wire.join_call(tensors, numbers), tensors)
    return target.forward(wire.join_call(tensors, numbers))


@one_blas_thread()
def main(name: str, declared: str, path: str) -> None:
    sys.path += [folder for folder in json.loads(path) if folder not in sys.path]  # to import what the parent could
    server = Server()
    keep_freed_memory()
    faulthandler.enable(all_threads=False)
    sys.argv = [name]  # the target may parse its own arguments on import
    try:
        target = open_target(name, **json.loads(declared))
    except UsageError as error:
        server.greet(error=str(error))
        return
    about = dataclasses.asdict(target.about)
    server.greet(operations=(*OPERATIONS, STEP), views=True, about=about, **target.declared.as_json())
    server.serve(functools.partial(compute, target))


if __name__ == "__main__":
    main(*sys.argv[1:])
