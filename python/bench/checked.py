"""Runs the workloads on pagewell without and with the check mode, from cold, and compares them."""

import sys
from typing import Any

from compare import MODULES, difference, run_torch
from compare import names_in as names_in
from workers import MIB, Worker, call_at_once, call_in_turn


def run_and_check(module: str, name: str) -> dict[str, Any]:
    import pagewell

    found: list[pagewell.Finding] = []
    pagewell.on_finding(found.append, 0)
    run = run_torch(module, name)
    return {**run, "findings": [str(finding) for finding in found]}


def main(chosen: list[str]) -> None:
    workers = [Worker("pagewell", "checked", {"check": is_on}) for is_on in (False, True)]
    print("workload | seconds: off, on | ratio | reserved MiB: off, on | ratio |")
    print("largest difference: of a rerun, of the checked run | findings")
    for module in MODULES:
        for name in call_at_once(workers, "names_in", module)[0]:
            if name not in (chosen or [name]):
                continue
            first, warm_up = call_at_once(workers, "run_and_check", module, name)
            [off], [on] = call_in_turn(workers, 1, "run_and_check", module, name)
            findings = warm_up["findings"] + on["findings"]
            cells = [
                f"{off['seconds']:.2f}, {on['seconds']:.2f}",
                f"{on['seconds'] / off['seconds']:.2f}",
                f"{off['reserved'] // MIB}, {on['reserved'] // MIB}",
                f"{on['reserved'] / off['reserved']:.2f}",
                f"{difference(first, off):.1e}, {difference(off, on):.1e}",
            ]
            print(name, *cells, len(findings), *findings[:2], sep=" | ", flush=True)
    for worker in workers:
        worker.process.communicate()


if __name__ == "__main__":
    main(sys.argv[1:])
