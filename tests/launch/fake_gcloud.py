"""Stands in for gcloud, ssh and scp. Each worker is a folder under FAKE_CLOUD."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

CLOUD = Path(os.environ.get("FAKE_CLOUD", ""))
WORKERS = ("w0", "w1")
WAITING = "WAITING_FOR_RESOURCES"
# The flags of each command that we use, as in Google's reference; ! marks those that it requires.
REFERENCE = {
    "tpu-vm create": "name --version! --accelerator-type --spot",
    "tpu-vm delete": "name",
    "tpu-vm list": "--filter --format",
    "tpu-vm ssh": "name --worker --command",
    "tpu-vm scp": "source target --worker",
    "queued-resources create": "name --runtime-version! --accelerator-type! --node-id! --spot",
    "queued-resources delete": "name --force",
    "queued-resources list": "--filter --format",
}


def shell(worker, command):
    home = CLOUD / "node" / worker
    return subprocess.call(["bash", "-c", command], cwd=home, env=os.environ | {"HOME": str(home)})


def parse(command, arguments, is_alpha):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    if is_alpha and command.endswith("create"):
        parser.add_argument("--autocheckpoint-enabled", action="store_true")
    for word in (*REFERENCE[command].split(), "--zone!", "--project", "--quiet"):
        options = {"action": "store_true"} if word in ("--spot", "--force", "--quiet") else {}
        parser.add_argument(
            word.rstrip("!"), **options, **{"required": True} if "!" in word else {}
        )
    return parser.parse_args(arguments)


def gcloud(is_alpha, group, verb, *arguments):
    flags, node = parse(f"{group} {verb}", arguments, is_alpha), CLOUD / "node"
    with (CLOUD / "calls").open("a") as calls:
        print(json.dumps([f"{group} {verb}", vars(flags)]), file=calls)
    if (fault := CLOUD / f"fail {verb}").exists():
        fault.unlink()
        return 1
    if (CLOUD / f"always fail {verb}").exists():
        return 255
    if (CLOUD / f"hang {verb}").exists():
        time.sleep(100)
    state = (node / "state").read_text() if node.exists() else ""
    if verb == "list":
        queued = {"READY": "ACTIVE", "PREEMPTED": "SUSPENDED"}
        of_request = queued.get(state, state) * (node / "queued").exists()
        print(state * (state != WAITING) if group == "tpu-vm" else of_request)
    elif verb == "create" and not state:
        for worker in WORKERS:
            (node / worker).mkdir(parents=True)
        (node / ("queued" if group == "queued-resources" else "direct")).touch()
        (node / "state").write_text(WAITING if (CLOUD / "full").exists() else "READY")
    elif verb == "delete" and state:
        node.rename(CLOUD / f"deleted {time.time()}")
    elif state != "READY" or verb == "create":
        return 1
    elif verb == "scp":
        if not (CLOUD / "agent").exists():
            sys.exit("SSH Key is not present in the SSH agent.")
        assert flags.worker == "all"
        for worker in WORKERS:
            shutil.copy(flags.source, node / worker / flags.target.partition(":")[2])
    else:
        chosen = WORKERS if flags.worker == "all" else [WORKERS[int(flags.worker)]]
        return max([shell(worker, flags.command) for worker in chosen])
    return 0


def main(program, *arguments):
    if program == "gcloud":
        is_alpha = arguments[0] == "alpha"
        assert arguments[is_alpha:][:2] == ("compute", "tpus")
        return gcloud(is_alpha, *arguments[is_alpha + 2 :])
    if program == "ssh":
        return shell(arguments[1].rpartition("@")[2], arguments[2])
    host, _, target = arguments[2].rpartition("@")[2].partition(":")
    shutil.copy(arguments[1], CLOUD / "node" / host / target)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
