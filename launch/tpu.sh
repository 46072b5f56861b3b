#!/bin/bash
# Runs a command of syntaxjax on a Cloud TPU, or on machines that ssh reaches.
#
#     launch/tpu.sh COMMAND --name NAME --zone ZONE [OPTION...] [-- JOB]
#     launch/tpu.sh COMMAND --hosts HOST,HOST... [OPTION...] [-- JOB]
#
# JOB is what follows `syntaxjax`, such as `check` or `study --design ...`. Flags alone mean `train`.
# Several hosts do `train` together, share a study's runs, and each do `check`. The first does the rest.
#
# Commands:
#     run       create if need be, install and start; do so again after a pre-emption, until done
#     create    make the TPU, and wait for it
#     install   copy this repository to every worker, and install it
#     start     start the job, detached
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
#     --delete           delete the TPU when `run` ends, whether the job finished or failed
#     --restarts N       how often `run` starts a failed job again (default: 5)
#     --patience MINUTES how long the workers or gcloud may fail to answer (default: 30)
#     --wait MINUTES     how long to wait for capacity (default: 1440)
#     --dry-run          print the commands, and do nothing

set -euo pipefail

usage() { sed -n '2,/^$/s/^# \{0,1\}//p' "$0"; }
fail() {
    echo "Error: $*" >&2
    exit 2
}
say() { echo "$(date +%T) $*" >&2; }

name='' zone='' type='' project='' runtime='' host_list='' extra=tpu restarts=5 patience=30 wait=1440
spot='' queued='' dry_run='' delete_at_end='' deleted='' grace=--autocheckpoint-enabled
poll=${SYNTAXJAX_POLL_SECONDS:-60}
limit=${SYNTAXJAX_ANSWER_SECONDS:-300} # for one call of gcloud, ssh or scp
long_limit=$((6 * limit))              # for one that creates, installs, stops or deletes
remote=syntaxjax-launch                # under each worker's home
port=12355
track='' charged='' scratch='' found='' watched=all sharded='' workers=1 stalled=0 waited=0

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
    --name | --zone | --type | --project | --runtime | --extra | --restarts | --patience | --wait | --hosts)
        (($#)) || fail "$option needs a value."
        variable=${option#--}
        printf -v "${variable/hosts/host_list}" %s "$1"
        shift
        ;;
    *) fail "There is no option $option. The arguments of syntaxjax go after --." ;;
    esac
done
[[ ${1:--} != -* ]] || set -- train "$@"
job=("$@")
IFS=, read -r -a hosts <<<"$host_list"

# Prints the value of the job's flag. Fails if the job does not have it.
value_of() {
    local argument previous=''
    for argument in "${job[@]}"; do
        if [[ $previous == "$1" || $argument == "$1"=* ]]; then
            echo "${argument#"$1"=}"
            return
        fi
        previous=$argument
    done
    return 1
}

writes_to_disk() {
    local flag path
    for flag in --workdir --out --items; do
        if path=$(value_of $flag) && [[ $path != gs://* ]]; then return; fi
    done
    return 1
}

can_be_sharded() { [[ ${job[0]} == study && -z $(value_of --shard || value_of --scheduler) ]]; }

# Ends the program after $limit seconds; 0 is no limit.
execute() {
    if [[ $dry_run ]]; then
        printf '%q ' "$@"
        echo
    elif command -v timeout >/dev/null; then
        timeout --foreground --kill-after=10 "$limit" "$@"
    else # macOS
        perl -e 'alarm shift; exec @ARGV' "$limit" "$@"
    fi
}

tpus() {
    execute gcloud ${track:+"$track"} compute tpus "$@" "--zone=$zone" \
        ${project:+"--project=$project"} --quiet
}

# Quoted for the worker's shell, so that every argument arrives as it was typed.
worker_command() { printf '%q ' bash "$remote/launch/worker.sh" "$@"; }

# on_workers all|INDEX COMMAND
on_workers() {
    if [[ -z $host_list ]]; then
        tpus tpu-vm ssh "$name" "--worker=$1" "--command=$2"
        return
    fi
    local index call calls=() status=0
    for index in "${!hosts[@]}"; do
        [[ $1 == all || $1 == "$index" ]] || continue
        execute ssh -n "${hosts[index]}" "$2" &
        calls+=($!)
        [[ -z $dry_run ]] || wait $!
    done
    for call in "${calls[@]}"; do wait "$call" || status=$?; done
    return $status
}

# Sets $found to the workers' statuses, one a line. A file takes their answers, since an ssh that
# has outlived its gcloud would keep a pipe open.
ask() {
    on_workers "$1" "$(worker_command status)" >"$scratch/answers" &&
        found=$(grep -E '^(running|idle|stopped|exit [0-9]+)$' "$scratch/answers")
}

on_exit() {
    rm -rf "$scratch"
    [[ -z $charged ]] || say "$name, if it exists, is charged for until you run:" \
        "$0 delete --name $name --zone $zone${project:+ --project $project}"
}

# Ends the script with this status, and with --delete deletes the TPU first.
finish() {
    [[ -z $delete_at_end ]] || delete || exit 1
    exit "$1"
}

give_up() {
    say "Giving up after $*"
    finish 1
}

# Says what is wrong, and gives up if it has been so for too long.
stall() {
    say "$1"
    ((++stalled <= patience)) || give_up "$patience minutes (--patience). The job may still be running."
}

# The same while there is no TPU. A request that was left behind might be granted, and charged for.
await_capacity() {
    say "$1"
    ((waited++ <= wait)) && return
    delete_at_end=yes
    give_up "$wait minutes without a TPU (--wait)."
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

has_one_host() { [[ $type =~ ^(v4|v5p|v5litepod|v6e)-[148]$ ]]; }

# gcloud copies to several workers only with its key in ssh-agent, and finds that out too late.
require_key_in_agent() {
    local key=$HOME/.ssh/google_compute_engine
    if [[ $dry_run ]] || has_one_host; then return; fi
    [[ -f $key.pub ]] ||
        fail "A TPU of several hosts needs gcloud's key. Run: ssh-keygen -t rsa -f $key"
    [[ $(ssh-add -L 2>/dev/null) == *"$(cut -d ' ' -f 2 "$key.pub")"* ]] ||
        fail "A TPU of several hosts needs gcloud's key in ssh-agent." \
            "Run: eval \"\$(ssh-agent)\" && ssh-add $key"
}

create() {
    local version state limit=$long_limit
    version=$(runtime_version) || exit
    [[ $dry_run ]] || charged=yes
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
        unknown) stall "gcloud does not answer." ;;
        *) stalled=0 && await_capacity "$name is $state." ;;
        esac
        sleep "$poll"
    done
}

# Deleting a queued resource deletes its TPU too. Sets $deleted if there was anything to delete.
delete() {
    local request state limit=$long_limit
    request=$(state_of queued-resources) || return
    state=$(state_of tpu-vm) || return
    if [[ $request || ($dry_run && $queued) ]]; then
        tpus queued-resources delete "$name" --force || return
    elif [[ $state$dry_run ]]; then
        tpus tpu-vm delete "$name" || return
    fi
    deleted=$request$state$dry_run charged=''
}

install() {
    local host limit=$long_limit
    if [[ $host_list ]]; then
        for host in "${hosts[@]}"; do execute scp -q "$archive" "$host:$remote.tar.gz" || return; done
    else
        tpus tpu-vm scp "$archive" "$name:$remote.tar.gz" --worker=all || return
    fi
    on_workers all "mkdir -p $remote && tar -xzf $remote.tar.gz -C $remote && $(worker_command install "$extra")"
}

# Taken once, so that edits made during a run do not reach a re-created TPU.
pack() {
    archive=$scratch/$remote.tar.gz
    [[ $dry_run ]] || (
        cd "$(dirname "$0")/.."
        git ls-files -z --cached --others --exclude-standard | tar -czf "$archive" --null -T -
    )
}

start_together() {
    local index joining
    if [[ -z $host_list ]]; then
        on_workers all "$(worker_command start train --detect_cluster "${job[@]:1}")"
        return
    fi
    for index in "${!hosts[@]}"; do
        joining=("--coordinator=${hosts[0]#*@}:$port" "--processes=${#hosts[@]}" "--process_id=$index")
        on_workers "$index" "$(worker_command start train "${joining[@]}" "${job[@]:1}")" || return
    done
}

# start_apart all|INDEX [ARGUMENT...]: each worker does the job by itself, on its own chips.
start_apart() {
    local how=start
    [[ $workers == 1 || $extra != tpu ]] || how=start-alone
    on_workers "$1" "$(worker_command $how "${job[@]}" "${@:2}")"
}

# On separate disks, no host would have all of a study's runs.
require_shared_folder() {
    local out witness
    out=$(value_of --out) && [[ $out != gs://* && -z $dry_run ]] || return 0
    witness=$(printf %q "${out%/}.$$.partial")
    on_workers 0 "cd $remote && mkdir -p $(printf %q "$(dirname "$out")") && touch $witness" &&
        on_workers all "cd $remote && { test -e $witness || echo unseen; }" >"$scratch/answers" &&
        on_workers 0 "cd $remote && rm $witness" || return
    ! grep -qx unseen "$scratch/answers" ||
        fail "The hosts do not share $out. A study's --out must be a gs:// path, or on a shared disk."
}

# Sets $watched to the workers that it started, and $sharded if a study's report is still to come.
start() {
    local index
    watched=all sharded='' workers=${#hosts[@]}
    if [[ ${job[0]} == train ]]; then
        start_together
        return
    elif [[ -z $host_list && $dry_run ]]; then
        workers=1
        has_one_host || say "This shows one worker. The others are counted once the TPU exists."
    elif [[ -z $host_list ]]; then
        ask all || return
        workers=$(grep -c . <<<"$found")
    fi
    if ((workers > 1)) && can_be_sharded; then
        sharded=yes
        require_shared_folder || return
        for ((index = 0; index < workers; index++)); do
            start_apart $index "--shard=$index/$workers" || return
        done
    else
        [[ ${job[0]} == check ]] || watched=0
        start_apart $watched
    fi
}

# The TPU's state or, while there is no TPU, that of the request for it.
machine_state() {
    local state=READY
    [[ $host_list ]] || state=$(state_of tpu-vm) || return
    [[ $state ]] || state=$(state_of queued-resources) || return
    echo "$state"
}

# Acts on the workers' statuses. It ends the script if the job has ended for good.
follow() {
    local statuses
    statuses=$(sort -u <<<"$found")
    if [[ $statuses == running || ($statuses == *running && ${job[0]} != train) ]]; then
        stalled=0
        return
    elif [[ $statuses == $'exit 0\nrunning' ]]; then
        stall "Some workers have finished, and the others have not."
        return
    fi
    on_workers "$watched" "$(worker_command logs)" || true
    [[ $statuses != *stopped* ]] || finish 1
    # 1 and 2 are a mistake, a failed check or a study's failed runs, which a restart does not mend.
    if [[ ${job[0]} != train ]] && ! grep -qv '^exit [012]$' <<<"$statuses"; then
        if [[ $sharded ]]; then
            say "The shards have ended. The first worker writes the report."
            if start_apart 0; then watched=0 sharded=''; else stall "It could not be started."; fi
            return
        fi
        [[ $statuses == 'exit 0' ]] || finish 1
    fi
    [[ $statuses != 'exit 0' ]] || finish 0
    say "The job ended (${statuses//$'\n'/, })."
    # 130 is a trainer that saved and stopped, as it does when a pre-emption begins.
    if [[ $statuses == *'exit 130'* ]]; then stall "It was interrupted."; else ((++failures)); fi
    limit=$long_limit on_workers "$watched" "$(worker_command stop)" || true
    started=''
}

# Looks at the job once a minute, and ends the script with it.
supervise() {
    local state started='' seen='' failures=0
    [[ $host_list ]] || charged=yes
    while ((failures <= restarts)); do
        state=$(machine_state) || state=unknown
        if [[ -z $state && $seen ]]; then
            say "$name has been deleted."
            charged=''
            exit 1
        fi
        case $state in
        READY)
            seen=yes waited=0
            if [[ -z $started ]]; then
                if install && start; then started=yes; else ((++failures)); fi
            elif ask "$watched"; then
                follow
            else
                stall "ssh does not reach every worker."
            fi
            ;;
        '' | PREEMPTED | TERMINATED | SUSPENDED | FAILED)
            if [[ $state ]] && writes_to_disk; then
                say "$name is $state. It is left as it is, since the job's files are on its disk."
                exit 1
            fi
            started='' seen='' stalled=0
            await_capacity "$name is ${state:-not there}. Creating it."
            if delete && create; then continue; fi
            say "It could not be created."
            ;;
        ACCEPTED | WAITING_FOR_RESOURCES | PROVISIONING) await_capacity "$name is $state." ;;
        unknown) stall "gcloud does not answer." ;;
        *) stall "$name is $state." ;;
        esac
        sleep "$poll"
    done
    give_up "$failures failures."
}

run() {
    if [[ $spot$delete_at_end ]] && writes_to_disk; then
        fail "A TPU's disk is lost with it. With --spot or --delete, the job must write to gs:// paths."
    fi
    if [[ -z $host_list ]]; then
        runtime_version >/dev/null
        if can_be_sharded && writes_to_disk && ! has_one_host; then
            fail "Each host of a $type has its own disk. A study's --out must be a gs:// path."
        fi
        require_key_in_agent
    fi
    pack
    [[ $dry_run ]] || supervise
    [[ $host_list ]] || create
    install
    start
    finish 0
}

case $command in
-h | --help) usage && exit ;;
run | create | install | start | status | logs | stop | delete) ;;
*) fail "There is no command $command. See $0 --help." ;;
esac
[[ $host_list || ($name && $zone) ]] || fail "Give --name and --zone, or --hosts."
for option in restarts patience wait; do
    [[ ${!option} =~ ^(0|[1-9][0-9]*)$ ]] || fail "--$option must be a whole number."
done
if [[ $host_list && ($command == create || $command == delete || $delete_at_end) ]]; then
    fail "Machines named with --hosts are yours to create and delete."
fi
if [[ ($command == run || $command == start) && ${job[*]} == train ]]; then
    fail "Give the arguments of syntaxjax after --."
fi

scratch=$(mktemp -d)
trap on_exit EXIT
case $command in
run) run ;;
create)
    runtime_version >/dev/null
    require_key_in_agent
    create
    ;;
install) pack && install ;;
start)
    start
    [[ -z $sharded ]] || say "Each worker does a shard. For the report, repeat this with \`run\`."
    ;;
delete)
    delete
    [[ $deleted ]] || fail "There is no $name in $zone of ${project:-the default project}."
    ;;
logs) limit=0 on_workers all "$(worker_command logs -f)" ;;
status | stop) limit=$long_limit on_workers all "$(worker_command "$command")" ;;
esac
