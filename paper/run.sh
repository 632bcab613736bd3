#!/usr/bin/env bash
# Reruns the paper's experiments. Each stage replaces its part of paper/records; run it again to resume.
# Usage: paper/run.sh DATA [WORK [STAGE...]]. paper/README.md lists the stages, and the files that DATA holds.
set -euo pipefail
all=(tuning {distilled,rivals}:{135m,360m} frontier:{135m,360m,olmo,granite} methods factorial scale summaries
    ruler agent agent_log edits codecs replay traffic served stream speed coverage)
data=$(realpath -e "${1:?usage: paper/run.sh DATA [WORK [STAGE...]]}")
paper=$(realpath "$(dirname "$0")")
stages=("${@:3}")
((${#stages[@]})) || stages=("${all[@]}")
for stage in "${stages[@]}"; do
    [[ " ${all[*]} gpu " == *" $stage "* ]] || { echo "no stage $stage; there are: ${all[*]} gpu" >&2; exit 2; }
done
mkdir -p "${2:-outputs/paper}" && cd "${2:-outputs/paper}"

mixture=nq_xquad_hotpotqa_2wiki.jsonl with_code=nq_xquad_hotpotqa_2wiki_code.jsonl
(
    flock 9 # two stages may start together
    # Links, so that records name no path of this machine.
    ln -sfn "$data" data
    ln -sfn "$paper/weights" weights
    ln -sfn "$paper/summaries.py" summaries.py
    # A change to the source starts every job afresh, so all stages run from one wheel, of the last commit.
    if [ ! -d frozen ]; then
        rm -rf freezing
        pip install -q --no-deps --target freezing "git+file://$(dirname "$paper")"
        mv freezing frozen
    fi
) 9>lock
export PYTHONPATH=$PWD/frozen
# Freed memory is kept, in huge pages, so that times are not those of a virtual machine's page faults.
export THP_MEM_ALLOC_ENABLE=1 GLIBC_TUNABLES=glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554432
GLIBC_TUNABLES+=:glibc.malloc.trim_threshold=17179869184:glibc.malloc.top_pad=268435456

run() { chunkreuse -m store.device_gib=4 wandb.mode=disabled reference_cache=reference "$@"; }
untimed() { OMP_NUM_THREADS=1 run timing.repeats=0 "$@"; }
hotpotqa=(task=hotpotqa task.path=data/hotpotqa.json task.offset=50) # DriftBlend was tuned on the first 50

# Copies a group's records, and compresses them. texts.jsonl stays behind: it holds the data sets' text.
keep() {
    for group; do
        rm -rf "$paper/records/$group"
        (cd runs && find "$group" \( -name '*.json' -o -name records.jsonl \) -exec cp --parents -t "$paper/records" {} +)
        find "$paper/records/$group" \( -name summary.json -o -name records.jsonl \) -exec xz {} +
    done
}

# fit GROUP NAME OVERRIDE...
fit() {
    [ -e $with_code ] || python "$paper/mixture.py" data $mixture $with_code
    chunkreuse-train task=qa task.path=$mixture store.device_gib=1 wandb.mode=disabled "output_dir=$1/$2" "${@:3}"
    install -Dm644 "$1/$2/training.json" "$paper/records/$1/$2.json"
}

# tune METHOD ENCODE_AFTER RATE...
tune() {
    for rate in "${@:3}"; do
        OMP_NUM_THREADS=1 fit tuning "$1_$2_$rate" "method=$1" "method.encode_after=$2" "train.lr=$rate" train.steps=100 \
            "${options[@]}"
    done
}

# train NAME MODEL OVERRIDE...
train() {
    fit "training/$2" "$1" "model=smollm2-$2" train.steps=500 "${@:3}"
    install -Dm644 "training/$2/$1/weights.safetensors" "weights/$2/$1.safetensors"
}

# Each rival at its authors' context and rate, then after the background at several rates.
stage_tuning() {
    local options=()
    tune kv_packet nothing 0.001
    tune kv_packet background 0.001 0.003 0.01
    tune sempic nothing 0.0005
    tune sempic background 0.0005 0.0015 0.005
    options=(method.exact_first=false) # one copy of each chunk, as the others store
    tune cacherepair nothing 0.0003
    tune cacherepair background 0.0001 0.0003 0.001
}

stage_distilled() {
    local -A steps=([135m]=300 [360m]=150)
    fit "first/$1" distilled "model=smollm2-$1" method=distilled train.steps=500
    OMP_NUM_THREADS=1 train distilled "$1" method=distilled "method.weights=first/$1/distilled/weights.safetensors" \
        task.path=$with_code "train.steps=${steps[$1]}" train.seed=1
}

stage_rivals() {
    rival() { OMP_NUM_THREADS=1 train "$2" "$1" "method=$2" method.encode_after=background "${@:3}"; }
    rival "$1" kv_packet train.lr=0.01
    rival "$1" sempic train.lr=0.0015
    rival "$1" cacherepair train.lr=0.0001 method.exact_first=false
}

held_out=("${hotpotqa[*]} task.passages=6" "task=2wiki task.path=data/2wiki.json task.passages=6"
    "task=musique task.path=data/musique.jsonl task.passages=4")

# in_turn GROUP OVERRIDE... runs a sweep on each held-out set. Its jobs take turns.
in_turn() {
    local task set
    for task in "${held_out[@]}"; do
        read -ra set <<<"$task"
        run take_turns=true "${set[@]}" task.limit=50 "output_dir=runs/$1" "${@:2}"
    done
    keep "$1"
}

# The 135M runs whole curves. The larger models run the points near CacheBlend's time. All but Granite run half of it too.
stage_frontier() {
    local two_copies='+sweeps.two_copies="method=driftblend method.match=chunks"'
    local sempic="+sweeps.sempic='method=sempic method.encode_after=background method.weights=weights/$1/sempic.safetensors'"
    local one_copy="method=driftblend method.match=chunks method.exact_first=false"
    local rivals=('+sweeps.rivals="method=reposition,cacheblend method.encode_after=bos,passages"'
        '+sweeps.epic="method=epic method.encode_after=passages method.k=4,24"')
    case $1 in
    135m) in_turn frontier/135m experiment=frontier "$two_copies" "$sempic" ;;
    360m) in_turn frontier/360m model=smollm2-360m "${rivals[@]}" "$two_copies" "$sempic" \
        '+sweeps.infoflow="method=infoflow method.encode_after=passages method.ratio=0.12"' \
        '+sweeps.quick="method=driftblend_quick method.ratio=0.04,0.18"' \
        "+sweeps.distilled='method=distilled method.weights=weights/360m/distilled.safetensors method.ratio=0,0.04,0.18'" ;;
    olmo) in_turn frontier/olmo model.name=allenai/OLMo-2-0425-1B-Instruct "${rivals[@]}" \
        '+sweeps.infoflow="method=infoflow method.encode_after=passages method.ratio=0.14"' \
        '+sweeps.quick="method=driftblend_quick method.ratio=0.05,0.21"' "+sweeps.one_copy='$one_copy method.ratio=0.14'" ;;
    granite) in_turn frontier/granite model.name=ibm-granite/granite-3.3-2b-instruct \
        '+sweeps.rivals="method=reposition,cacheblend"' '+sweeps.epic="method=epic method.encode_after=passages method.k=26"' \
        '+sweeps.infoflow="method=infoflow method.encode_after=passages method.ratio=0.12"' \
        '+sweeps.quick="method=driftblend_quick method.ratio=0.18"' "+sweeps.one_copy='$one_copy method.ratio=0.12'" ;;
    esac
}

stage_methods() {
    local trained="method.encode_after=background method.weights=weights/135m"
    # The selectors that are given a stored context are also given about as many FLOPs as DriftBlend spends.
    OMP_NUM_THREADS=1 in_turn methods timing.repeats=0 \
        '+sweeps.classic="method=reposition,prompt_cache,pie,llamacpp,ape,random,no_context"' \
        '+sweeps.cacheblend="method=cacheblend,cacheblend_paper,cacheblend_lmcache,cacheblend_authors"' \
        '+sweeps.selectors="method=epic,prophetkv,infoflow,a3,kvshare,agentkvshift,cacheclip"' \
        '+sweeps.driftblend="method=driftblend method.match=chunks"' \
        '+sweeps.distilled="method=distilled method.ratio=0.15,0"' \
        '+sweeps.by_layer="method=cacheblend,kvshare,a3 method.encode_after=background method.ratio=0.22"' \
        '+sweeps.by_probe="method=prophetkv,infoflow,agentkvshift method.encode_after=background method.ratio=0.18"' \
        '+sweeps.others="method=epic,reposition,cacheclip method.encode_after=background method.k=32"' \
        "+sweeps.kv_packet='method=kv_packet $trained/kv_packet.safetensors'" \
        "+sweeps.sempic='method=sempic $trained/sempic.safetensors'" \
        "+sweeps.cacherepair='method=cacherepair method.exact_first=false $trained/cacherepair.safetensors'"
}

stage_factorial() {
    OMP_NUM_THREADS=1 in_turn factorial experiment=ablation
}

stage_scale() { python "$paper/scale.py" data "$paper/records/scale.json"; }

stage_summaries() {
    untimed take_turns=true batch_size=10 output_dir=runs/summaries task=musique task._target_=summaries.Summaries \
        task.path=data/musique.jsonl task.passages=4 task.limit=50 task.max_new_tokens=96 \
        '+sweeps.rivals="method=reposition,cacheblend method.encode_after=bos,passages"' \
        '+sweeps.epic="method=epic method.encode_after=passages method.k=24"' \
        '+sweeps.ours="method=driftblend_quick,distilled method.ratio=0.18"'
    keep summaries
}

stage_agent() {
    local set=(task=agent_edit task.limit=228 "${disk[@]}" output_dir=runs/agent) # 12 of each kind
    untimed method=prefix,pie,cacheblend "${set[@]}"
    untimed method=driftblend method.match=edits method.ratio=0.15,0.2 "${set[@]}"
    keep agent
}

stage_ruler() {
    mkdir -p essays
    # MuSiQue's paragraphs, since no method was tuned or trained on any.
    python -c 'import json, sys
paragraphs = (each["paragraph_text"] for line in sys.stdin for each in json.loads(line)["paragraphs"])
print(*dict.fromkeys(paragraphs))' <data/musique.jsonl >essays/musique.txt
    for length in 1024 2048 4096; do
        local set=(task=ruler task.path=essays "task.max_tokens=$length" "${disk[@]}" output_dir=runs/ruler)
        untimed method=reposition,cacheblend,distilled "${set[@]}"
        untimed method=driftblend method.match=chunks "${set[@]}"
        untimed method=cacheblend method.encode_after=passages "${set[@]}"
    done
    keep ruler
}

stage_replay() { python "$paper/replay.py" data/mooncake_conversation.jsonl "$paper/records/replay.json"; }

stage_coverage() { python "$paper/honesty.py"; }

stage_traffic() {
    python "$paper/traffic.py" data/xquad.en.json traffic.json
    xz <traffic.json >"$paper/records/traffic.json.xz"
}

stage_served() {
    local set=(experiment=retrieval_stream task.path=data/xquad.en.json task.limit=200 task.cold_start=100 output_dir=runs/served)
    local replaced=instruction_edited,record_edited,source_replaced,tool_removed_front,result_truncated,result_pruned
    both() {
        untimed "$@" "${set[@]}"
        untimed "$@" serving=none task.marked=true "${set[@]}"
    }
    both method=cacheblend &
    untimed method=cacheblend serving=none,on task=agent_edit "task.kinds=[$replaced]" task.limit=72 output_dir=runs/served
    both method=distilled method.ratio=0
    wait $!
    keep served
}

stage_stream() {
    run experiment=retrieval_stream method=prefix,cacheblend,distilled store.device_gib=0.25,1,4 task.rate=0.4 \
        task.path=data/xquad.en.json task.limit=200 task.cold_start=100 output_dir=runs/stream
    keep stream
}

stage_agent_log() {
    # The requests of the first three conversations.
    untimed method=prefix_hosted,pie,driftblend task=agent_trace task.path=data/tau_bench.json task.limit=31 \
        task.policy=append,prune task.history=1 take_turns=true batch_size=1 output_dir=runs/agent_log
    keep agent_log
}

stage_speed() {
    mkdir -p runs/speed
    benchmark() { [ -e "runs/speed/$1.json" ] || chunkreuse-benchmark "$@" --repeats 10 --json "runs/speed/$1.json"; }
    benchmark prefill --cases cacheblend driftblend distilled prompt_cache reposition prefix pie nothing_stored --ratio 0.15 0
    for mode in decode batch scaling throughput; do benchmark $mode; done
    keep speed
}

# Not among the default stages, since it needs a GPU with 80 GB. It needs no data and no download.
stage_gpu() {
    mkdir -p runs/gpu
    python "$paper/../scripts/gpu_check.py" --repeats 10 --json runs/gpu/check.json
    benchmark() { chunkreuse-benchmark "$@" --model random:llama-3.1-8b --json "runs/gpu/$1.json"; }
    benchmark prefill --chunks 2 64 --cases cacheblend driftblend reposition pie nothing_stored
    benchmark batch
    keep gpu
}

stage_edits() {
    local set=(task=code_edit task.path=data/crosscodeeval.jsonl task.max_tokens=600 task.max_new_tokens=24
        task.limit=16 "${disk[@]}" output_dir=runs/edits)
    untimed method=pie "${set[@]}"
    untimed method=driftblend method.match=edits "${set[@]}"
    keep edits
}

stage_codecs() {
    local set=("${hotpotqa[@]}" task.passages=6 task.limit=50 store.codec=null,fp8,int8,int4,int2 output_dir=runs/codecs)
    untimed method=cacheblend "${set[@]}"
    # The same requests, after a history that is a prefix of them: the codec's error alone.
    untimed method=prefix task.history=same "${set[@]}"
    keep codecs
}

for stage in "${stages[@]}"; do
    # A stage's commands share their KV on disk. The path is part of a job's id, so it depends on the stage alone.
    kv=kv_${stage/:/_}
    disk=(store=tiered store.host_gib=0 "store.path=$kv")
    "stage_${stage%:*}" "${stage#*:}"
    rm -rf "$kv"
done
