"""Measure speed on fixed workloads, offline or through a server."""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import psutil

import engine
from engine.bench.workloads import GREEDY, SCHEMA, WORKLOADS, Rates, Workload
from engine.cli import flags
from engine.common.sampling_params import SamplingParams
from engine.config import MAX_LORAS, check
from engine.errors import ConfigError
from engine.server.config import KEY_VARIABLES, check_api_key, keys_from_environment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_argument(parser, "a hub id or a folder; with --base-url, its served name")
    parser.add_argument(
        "--workload", action="append", choices=WORKLOADS, help="may be repeated (default: decode, batch and prefill)"
    )
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="timed runs after one warm-up (default: 3)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument(
        "--dummy-loras", type=int, metavar="N", help="requests take turns among N random adapters of --max-lora-rank"
    )
    sampling = flags.add_sampling_arguments(parser, f"{flags.GREEDY_FIRST} The model's own defaults do not apply.")
    sampling.add_argument("--request-seed", type=int, metavar="N", help="give every request this seed")
    sampling.add_argument("--logprobs", type=int, metavar="N", help="ask for the N likeliest tokens at each step")
    sampling.add_argument("--json-schema", action="store_true", help="hold every output to a schema of records")
    add = parser.add_argument_group("server", f"A key is read from ${KEY_VARIABLES[0]}.").add_argument
    add("--base-url", metavar="URL", help="put the load on this running server (default workload: cpu-batch)")
    add("--max-concurrency", type=int, metavar="N", help="requests open at a time (default: all of the workload's)")
    add("--compare-offline", action="store_true", help="also load MODEL here, and alternate offline and served runs")
    flags.add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    check.integer("--repeats", args.repeats, 1)
    if args.base_url is None and (args.max_concurrency is not None or args.compare_offline):
        raise ConfigError("--max-concurrency and --compare-offline are for a server. Give its --base-url.")
    if args.dummy_loras is not None:
        check.integer("--dummy-loras", args.dummy_loras, 1, MAX_LORAS)
        if args.base_url is not None or not getattr(args, "enable_lora", True):
            raise ConfigError("--dummy-loras needs its own engine, with adapters on. On a server, name one as MODEL.")
        args.enable_lora, args.max_loras = True, getattr(args, "max_loras", args.dummy_loras)
    given = flags.given_flags(args, SamplingParams)
    extra = {"seed": args.request_seed, "logprobs": args.logprobs}
    given |= {name: value for name, value in extra.items() if value is not None}
    asked = SamplingParams(**given)  # A bad value is refused before the model loads.
    sampling = {"temperature": float(flags.has_filter(asked) or "seed" in given), **given}
    schema = SCHEMA if args.json_schema else None
    workloads = {name: replace(workload, sampling=sampling, schema=schema) for name, workload in WORKLOADS.items()}
    report = (_offline if args.base_url is None else _served)(args, workloads) | {"sampling": sampling}
    report |= {"schema": schema} if schema else {}
    report |= {"dummy_loras": args.dummy_loras} if args.dummy_loras else {}
    print(json.dumps(report, indent=2) if args.json else "\n".join(_lines(report)))
    return 0


def _lines(report: dict[str, Any]) -> Iterator[str]:
    if report["sampling"] != GREEDY:
        yield "sampling: " + ", ".join(f"{name}={value}" for name, value in report["sampling"].items())
    if "schema" in report:
        yield "with a JSON schema on every request"
    if "dummy_loras" in report:
        yield f"with {report['dummy_loras']} adapter(s) in turn"
    if "first_token_seconds" in report:
        yield f"process start to first token: {report['first_token_seconds']:.1f} s"
    for name, row in report["workloads"].items():
        line = f"{name}: {_rates(row)}"
        if share := row.get("bandwidth_share"):
            # A CPU's figure is no ceiling: the kernels read several streams at once, and can pass it.
            yardstick = "rate at which torch reads memory" if report["device"] == "cpu" else "memory bandwidth"
            line += f", {share:.0%} of the {yardstick} ({report['bandwidth'] / 1e9:,.0f} GB/s)"
        yield line
        if "offline" in row:
            yield f"  offline: {_rates(row['offline'])}; serving reaches {row['share_of_offline']:.1%} of it"
        for what, percentiles in row.get("latency_seconds", {}).items():
            figures = ", ".join(f"{label} {seconds * 1000:,.1f}" for label, seconds in percentiles.items())
            yield f"  {what.replace('_', ' ')}, ms: {figures}"


def _rates(row: dict[str, Any]) -> str:
    return str(Rates(row["median"], row["lowest"], row["highest"]))


def _load(args: argparse.Namespace) -> "engine.LLM":
    return engine.LLM(**flags.engine_options(args), skip_tokenizer_init=not (args.json_schema or "tokenizer" in args))


def _served(args: argparse.Namespace, workloads: dict[str, Workload]) -> dict[str, Any]:
    from engine.bench import serving

    options, keys = flags.engine_options(args), keys_from_environment()
    if args.max_concurrency is not None:
        check.integer("--max-concurrency", args.max_concurrency, 1)
    if len(options) > 1 and not args.compare_offline:
        raise ConfigError("Engine options cannot change a running server. Give them to `engine serve`.")
    client = serving.Client(args.base_url, args.model, check_api_key(keys[0]) if keys else None)
    with ExitStack() as stack:
        alone = None
        if args.compare_offline:
            from engine.bench import offline

            alone = partial(offline.run_once, stack.enter_context(_load(args)))
        rows = {
            name: serving.measure(client, workloads[name], args.repeats, args.max_concurrency, alone)
            for name in args.workload or ["cpu-batch"]
        }
    return {"workloads": rows}


def _offline(args: argparse.Namespace, workloads: dict[str, Workload]) -> dict[str, Any]:
    from engine.bench import offline
    from engine.bench.dummy_adapters import dummy_adapters

    with _load(args) as llm, ExitStack() as stack:
        llm.generate({"prompt_token_ids": [0]}, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
        first_token = time.time() - psutil.Process().create_time()
        if args.dummy_loras and llm.limits.adapters:
            adapters = stack.enter_context(dummy_adapters(llm.limits.adapters, args.dummy_loras))
            workloads = {name: replace(workload, adapters=adapters) for name, workload in workloads.items()}
        device, weight_bytes = llm.config.device, llm.limits.step_bytes
        rows = {}
        usual = [f"{'cpu' if device == 'cpu' else 'gpu'}-{kind}" for kind in ("decode", "batch", "prefill")]
        for index, name in enumerate(args.workload or usual):
            first_seed = index * (args.repeats + 1)
            rows[name] = asdict(offline.measure(llm, workloads[name], range(first_seed, first_seed + args.repeats + 1)))
    report = {"device": device, "first_token_seconds": first_token, "workloads": rows}
    for name in rows.keys() & {"cpu-decode", "gpu-decode"}:
        bandwidth = report["bandwidth"] = offline.memory_bandwidth(device)
        rows[name]["bandwidth_share"] = rows[name]["median"] * weight_bytes / bandwidth
    return report
