#!/bin/bash
# Trains on a Cloud TPU, or on machines that ssh reaches.
#
#     launch/tpu.sh COMMAND --name NAME --zone ZONE [OPTION...] [-- TRAIN_ARGUMENT...]
#     launch/tpu.sh COMMAND --hosts HOST,HOST... [OPTION...] [-- TRAIN_ARGUMENT...]
#
# Commands:
#     run       create if need be, install and start; do so again after a pre-emption, until done
#     create    make the TPU, and wait for it
#     install   copy this repository to every worker, and install it
#     start     start `syntaxjax train` on every worker, detached
#     status | logs | stop | delete
#
# Options:
#     --type TYPE        v4-8, v5litepod-16, v5p-8, v6e-8, ...; needed to create
#     --spot             cheaper, and may be pre-empted
#     --queued           a queued resource, which waits for capacity
#     --no-grace         do not ask for time to save before maintenance, which needs `gcloud alpha`
#     --project PROJECT  default: gcloud's
#     --runtime VERSION  default: the type's
#     --extra EXTRA      tpu (the default), or cuda for GPU hosts
#     --delete           delete the TPU when `run` ends, whether training finished or failed
#     --restarts N       how often `run` starts a failed job again (default: 5)
#     --dry-run          print the commands, and do nothing

set -euo pipefail

usage() { sed -n '2,/^$/s/^# \{0,1\}//p' "$0"; }
fail() {
    echo "Error: $*" >&2
    exit 2
}
say() { echo "$(date +%T) $*" >&2; }

name='' zone='' type='' project='' runtime='' host_list='' extra=tpu restarts=5
spot='' queued='' dry_run='' delete_at_end='' deleted='' grace=--autocheckpoint-enabled
poll=${SYNTAXJAX_POLL_SECONDS:-60}
remote=syntaxjax-launch # under each worker's home
port=12355
track=''

command=${1:---help}
shift || true
while (($#)); do
    option=$1
    shift
    if [[ $option == --*=* ]]; then
        set -- "${option#*=}" "$@"
        option=${option%%=*}
    fi
    case $option in
    --) break ;;
    --spot) spot=--spot ;;
    --queued) queued=yes ;;
    --no-grace) grace='' ;;
    --dry-run) dry_run=yes ;;
    --delete) delete_at_end=yes ;;
    --name | --zone | --type | --project | --runtime | --extra | --restarts | --hosts)
        (($#)) || fail "$option needs a value."
        variable=${option#--}
        printf -v "${variable/hosts/host_list}" %s "$1"
        shift
        ;;
    *) fail "There is no option $option. The arguments of syntaxjax train go after --." ;;
    esac
done
training=("$@")
IFS=, read -r -a hosts <<<"$host_list"

execute() {
    if [[ $dry_run ]]; then
        printf '%q ' "$@"
        echo
    else
        "$@"
    fi
}

tpus() {
    execute gcloud ${track:+"$track"} compute tpus "$@" "--zone=$zone" \
        ${project:+"--project=$project"} --quiet
}

# Quoted for the worker's shell, so that every argument arrives as it was typed.
worker_command() { printf '%q ' bash "$remote/launch/worker.sh" "$@"; }

on_workers() {
    if [[ -z $host_list ]]; then
        tpus tpu-vm ssh "$name" --worker=all "--command=$1"
        return
    fi
    local host job jobs=() status=0
    for host in "${hosts[@]}"; do
        execute ssh -n "$host" "$1" &
        jobs+=($!)
        [[ -z $dry_run ]] || wait $!
    done
    for job in "${jobs[@]}"; do wait "$job" || status=$?; done
    return $status
}

# The state of the tpu-vm or queued-resources called $name; nothing if there is none. Unlike
# `describe`, this fails only if the question could not be asked.
state_of() {
    local field=state
    [[ $1 == tpu-vm ]] || field=state.state
    [[ $dry_run ]] || tpus "$1" list "--filter=name~/$name\$" "--format=value($field)"
}

runtime_version() {
    case ${runtime:+given}$type in
    given?*) echo "$runtime" ;;
    v4-*) echo tpu-ubuntu2204-base ;;
    v5litepod-*) echo v2-alpha-tpuv5-lite ;;
    v5p-*) echo v2-alpha-tpuv5 ;;
    v6e-*) echo v2-alpha-tpuv6e ;;
    *) fail "--type must be like v4-8, v5litepod-8 (a v5e), v5p-8 or v6e-8, or come with --runtime." ;;
    esac
}

# gcloud copies to several workers only with its key in ssh-agent, and finds that out too late.
require_key_in_agent() {
    local key=$HOME/.ssh/google_compute_engine
    [[ $dry_run || $type =~ ^(v4|v5p|v5litepod|v6e)-[148]$ ]] && return
    [[ -f $key.pub ]] ||
        fail "A TPU of several hosts needs gcloud's key. Run: ssh-keygen -t rsa -f $key"
    [[ $(ssh-add -L 2>/dev/null) == *"$(cut -d ' ' -f 2 "$key.pub")"* ]] ||
        fail "A TPU of several hosts needs gcloud's key in ssh-agent." \
            "Run: eval \"\$(ssh-agent)\" && ssh-add $key"
}

create() {
    local version state
    version=$(runtime_version) || exit
    if [[ -z $queued ]]; then
        track=${grace:+alpha} tpus tpu-vm create "$name" "--accelerator-type=$type" \
            "--version=$version" $spot $grace
        return
    fi
    track=${grace:+alpha} tpus queued-resources create "$name" "--node-id=$name" \
        "--accelerator-type=$type" "--runtime-version=$version" $spot $grace || return
    until [[ $dry_run ]]; do
        state=$(state_of queued-resources) || state=unknown
        case $state in
        ACTIVE) return ;;
        FAILED | SUSPENDED | '') return 1 ;;
        esac
        say "$name is $state."
        sleep "$poll"
    done
}

# Deleting a queued resource deletes its TPU too. Sets $deleted if there was anything to delete.
delete() {
    local request state
    request=$(state_of queued-resources) || return
    state=$(state_of tpu-vm) || return
    if [[ $request || ($dry_run && $queued) ]]; then
        tpus queued-resources delete "$name" --force && deleted=yes
    elif [[ $state$dry_run ]]; then
        tpus tpu-vm delete "$name" && deleted=yes
    fi
}

install() {
    local host
    if [[ $host_list ]]; then
        for host in "${hosts[@]}"; do execute scp -q "$archive" "$host:$remote.tar.gz" || return; done
    else
        tpus tpu-vm scp "$archive" "$name:$remote.tar.gz" --worker=all || return
    fi
    on_workers "mkdir -p $remote && tar -xzf $remote.tar.gz -C $remote && $(worker_command install "$extra")"
}

# Taken once, so that edits made during a run do not reach a re-created TPU.
pack() {
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    archive=$scratch/$remote.tar.gz
    [[ $dry_run ]] || (
        cd "$(dirname "$0")/.."
        git ls-files -z --cached --others --exclude-standard | tar -czf "$archive" --null -T -
    )
}

start() {
    local index joining
    if [[ -z $host_list ]]; then
        on_workers "$(worker_command start --detect_cluster "${training[@]}")"
        return
    fi
    for index in "${!hosts[@]}"; do
        joining=("--coordinator=${hosts[0]#*@}:$port" "--processes=${#hosts[@]}" "--process_id=$index")
        execute ssh -n "${hosts[index]}" "$(worker_command start "${joining[@]}" "${training[@]}")" || return
    done
}

statuses() {
    on_workers "$(worker_command status)" | grep -E '^(running|idle|stopped|exit [0-9]+)$' | sort -u
}

is_in_bucket() { [[ " ${training[*]}" =~ \ --workdir[=\ ]gs:// ]]; }

# The TPU's state or, while there is no TPU, that of the request for it.
machine_state() {
    local state=READY
    [[ $host_list ]] || state=$(state_of tpu-vm) || return
    [[ $state ]] || state=$(state_of queued-resources) || return
    echo "$state"
}

# Returns when training has finished (0), or has been stopped or given up (1).
supervise() {
    local state found started='' seen='' failures=0
    while ((failures <= restarts)); do
        state=$(machine_state) || state=unknown
        if [[ -z $state && $seen ]]; then
            say "$name has been deleted."
            return 1
        fi
        case $state in
        READY)
            seen=yes
            if [[ -z $started ]]; then
                if install && start; then started=yes; else failures=$((failures + 1)); fi
            elif found=$(statuses) && [[ $found != running && $found != $'exit 0\nrunning' ]]; then
                on_workers "$(worker_command logs)" || true
                [[ $found != 'exit 0' ]] || return 0
                [[ $found != *stopped* ]] || return 1
                # 130 is a trainer that saved and stopped, as it does when a pre-emption begins.
                [[ $found == *'exit 130'* ]] || failures=$((failures + 1))
                say "Training ended (${found//$'\n'/, })."
                on_workers "$(worker_command stop)" || true
                started=''
            fi
            ;;
        '' | PREEMPTED | TERMINATED | SUSPENDED | FAILED)
            if [[ $state ]] && ! is_in_bucket; then
                say "$name is $state. It is left as it is, since --workdir is on its disk."
                return 1
            fi
            say "$name is ${state:-not there}. Creating it."
            started='' seen=''
            if delete && create; then continue; fi
            say "It could not be created. Trying again."
            ;;
        *) say "$name is $state." ;;
        esac
        sleep "$poll"
    done
    say "Giving up after $failures failures."
    return 1
}

run() {
    local status=0
    [[ -z $spot$delete_at_end ]] || is_in_bucket ||
        fail "A TPU's disk is lost with it. With --spot or --delete, --workdir must be a gs:// path."
    if [[ -z $host_list ]]; then
        runtime_version >/dev/null
        require_key_in_agent
    fi
    pack
    if [[ $dry_run ]]; then
        [[ $host_list ]] || create
        install
        start
    else
        supervise || status=$?
    fi
    if [[ $delete_at_end ]] && delete; then
        return $status
    elif [[ -z $host_list$dry_run ]]; then
        say "$name is charged for until you run:" \
            "$0 delete --name $name --zone $zone${project:+ --project $project}"
    fi
    [[ $delete_at_end ]] && return 1
    return $status
}

case $command in
-h | --help) usage && exit ;;
run | create | install | start | status | logs | stop | delete) ;;
*) fail "There is no command $command. See $0 --help." ;;
esac
[[ $host_list || ($name && $zone) ]] || fail "Give --name and --zone, or --hosts."
[[ $restarts =~ ^[0-9]+$ ]] || fail "--restarts must be a whole number."
if [[ $host_list && ($command == create || $command == delete || $delete_at_end) ]]; then
    fail "Machines named with --hosts are yours to create and delete."
fi
if [[ ($command == run || $command == start) && $# == 0 ]]; then
    fail "Give the arguments of syntaxjax train after --."
fi

case $command in
create)
    runtime_version >/dev/null
    require_key_in_agent
    create
    ;;
install) pack && install ;;
delete)
    delete
    [[ $deleted ]] || fail "There is no $name in $zone of ${project:-the default project}."
    ;;
logs) on_workers "$(worker_command logs -f)" ;;
status | stop) on_workers "$(worker_command "$command")" ;;
*) "$command" ;;
esac
