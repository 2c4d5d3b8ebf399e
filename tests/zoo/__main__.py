"""Takes transformers' architectures through from_pretrained, check and save_pretrained on many meshes."""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

import parakit as pk
from tests.zoo import models
from tests.zoo.running import run_type, verdict
from tests.zoo.trial import BASIC, MESHES

LEAST_PASSES, LEAST_PART_OF_DECLARED = 145, 0.9


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.zoo", description=__doc__)
    parser.add_argument("names", nargs="*", help="such as llama or vision/vit; by default, all")
    parser.add_argument("--results", type=Path, default=Path("build/zoo.jsonl"), help="one line a type")
    parser.add_argument("--resume", action="store_true", help="keep the results so far, and run the others")
    parser.add_argument("--retry", action="store_true", help="as --resume, but run failed types again")
    parser.add_argument("--mesh", action="append", choices=MESHES, help="only this one; may be repeated")
    options = parser.parse_args()
    if unknown := sorted(set(options.names) - set(models.NAMES)):
        parser.error(f"unknown types: {', '.join(unknown)}")

    results = {}
    if options.results.exists() and (options.names or options.resume or options.retry):
        results = {one["name"]: one for one in map(json.loads, options.results.read_text().splitlines())}
    done = {name for name, one in results.items() if options.resume or verdict(one) in ("pass", "unbuilt")}
    chosen = options.names or models.NAMES
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with pk.Cluster(2, device="cpu", threads=1) as cluster:
        for name in chosen:
            if name not in done or not (options.resume or options.retry):
                results[name] = run_type(cluster, name, options.mesh or MESHES)
                options.results.write_text("".join(f"{json.dumps(one)}\n" for one in results.values()))
                print(describe(results[name]), flush=True)
    return summarise([results[name] for name in chosen], is_whole=not (options.names or options.mesh))


def describe(result):
    lines = [f"{result['name']}: {verdict(result)}"]
    for mesh in MESHES:
        if "why" in result.get(mesh, {}):
            lines.append(f"  {mesh} {result[mesh].get('step', '')}: {result[mesh]['why']}")
    return "\n".join(lines)


def summarise(results, is_whole):
    causal = [one for one in results if one["name"] in models.CAUSAL]
    for title, group in (("Causal LMs", causal), ("Others", [one for one in results if one not in causal])):
        counts = ", ".join(f"{count} {word}" for word, count in Counter(map(verdict, group)).most_common())
        print(f"{title}: {len(group)} types: {counts}")
    split = [one["tp"] for one in results if "split" in one.get("tp", {})]
    declared = [one for one in split if one["declares"]]
    print(f"Split under tp: {sum(one['split'] for one in split)} of {len(split)}", end="; ")
    print(f"of those that declare a plan, {sum(one['split'] for one in declared)} of {len(declared)}")
    too_few = sum(verdict(one) == "pass" for one in causal) < LEAST_PASSES
    for mesh in [mesh for mesh in MESHES if mesh not in BASIC]:
        tried = [one[mesh] for one in results if mesh in one and one[mesh]["verdict"] != "idle"]
        counts = Counter(one["verdict"] if one.get("split", True) else "not split" for one in tried)
        line = f"{mesh}: {len(tried)} types: {', '.join(f'{n} {word}' for word, n in counts.most_common())}"
        if declared := [one for one in tried if one.get("declares")]:
            passes = sum(one["verdict"] == "pass" and one.get("split", True) for one in declared)
            line += f"; of those that declare a plan, {passes} of {len(declared)} pass"
            too_few |= passes < LEAST_PART_OF_DECLARED * len(declared)
        print(line)
    return (is_whole and too_few) or any(verdict(one) in ("wrong", "crash", "not split") for one in results)


if __name__ == "__main__":
    sys.exit(main())
