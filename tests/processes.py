"""`syntaxjax train` in processes of its own."""

import json
import os
import socket
import subprocess
import sys
import time

from support import SMALL

from syntaxjax.storage.records import read_records


def _command(run, settings, config):
    overrides = SMALL | {"train.devices": 0} | settings
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    return ["train", *flags, f"--config={config}", f"--workdir={run}"]


def _python(arguments, devices, **options):
    return subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def start(run, settings, *flags, config="mlm:tiny", devices=1, **options):
    arguments = "-m", "syntaxjax", *_command(run, settings, config), *flags
    return _python(arguments, devices, **options)


def start_in_turn(settings_by_run, config, devices):
    """One process for several commands, since starting it takes as long as a small run."""
    commands = [_command(run, settings, config) for run, settings in settings_by_run.items()]
    code = "import json, sys, syntaxjax.cli.main as m\n"
    code += "sys.exit(max(map(m.main, json.loads(sys.argv[1]))))"
    return _python(["-c", code, json.dumps(commands)], devices)


def start_hosts(runs, settings, devices=2, **options):
    """One process for each of `runs`, joined on loopback. `settings` may be one for each."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", f"--processes={len(runs)}"]
    each = settings if isinstance(settings, list) else [settings] * len(runs)
    return [
        start(run, own, *flags, f"--process_id={index}", devices=devices, **options)
        for index, (run, own) in enumerate(zip(runs, each, strict=True))
    ]


def finish(*processes, status=0):
    """What they wrote to standard error."""
    try:
        outputs = [process.communicate(timeout=600)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    if status is not None:
        assert [process.returncode for process in processes] == [status] * len(processes), outputs
    return outputs


def wait_for(condition, *processes):
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[1]
        time.sleep(0.01)


def last_step(run):
    return max((record["step"] for record in read_records(run / "metrics.jsonl")), default=-1)


def without_times(run):
    records = read_records(run / "metrics.jsonl")
    return [{k: v for k, v in record.items() if k != "tokens_per_second"} for record in records]
