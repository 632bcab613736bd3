#!/usr/bin/env bash
# Reruns the paper's experiments and replaces paper/records. Run it again to resume.
# Usage: paper/run.sh DATA [WORK]. paper/README.md lists the files that DATA holds.
set -euo pipefail
data=$(realpath -e "${1:?usage: paper/run.sh DATA [WORK]}")
paper=$(realpath "$(dirname "$0")")
records=$paper/records
mkdir -p "${2:-outputs/paper}" && cd "${2:-outputs/paper}"
ln -sfn "$data" data # so that records name no path of this machine

run() { chunkreuse -m store.device_gib=4 wandb.mode=disabled reference_cache=reference "$@"; }
untimed() { OMP_NUM_THREADS=1 run timing.repeats=0 "$@"; }
disk=(store=tiered store.host_gib=0 store.path=kv) # commands share their KV through it, about 10 GB
xquad=(task=xquad task.path=data/xquad.en.json task.passages=5 "${disk[@]}")
mixture=nq_xquad_hotpotqa_2wiki.jsonl
main=(task=hotpotqa task.path=data/hotpotqa.json task.limit=16 output_dir=runs/main)

judge() {
    untimed method=cacheblend,prophetkv "$@" task.limit=50 output_dir=runs/judge
    # On these tasks `auto` would also match by chunks, after one more warm-up.
    untimed method=driftblend method.match=chunks "$@" task.limit=50 output_dir=runs/judge
}

judge_small() {
    judge "$@"
    untimed method=distilled method.ratio=0.15,0 "$@" task.limit=50 output_dir=runs/judge
    untimed method=agentkvshift,kvshare,infoflow,reposition,epic,a3,llamacpp "$@" task.limit=50 output_dir=runs/judge
    untimed method=cacherepair method.encode_after=background method.weights=trained/cacherepair/weights.safetensors \
        "$@" task.limit=50 output_dir=runs/judge
}

fit() { chunkreuse-train task=qa "task.path=$mixture" store.device_gib=1 wandb.mode=disabled "$@"; }

train() {
    fit "method=$1" train.steps=500 "output_dir=trained/$1" "${@:2}"
    install -Dm644 "trained/$1/training.json" "runs/training/$1.json"
}

# tune METHOD ENCODE_AFTER RATE...
tune() {
    for rate in "${@:3}"; do
        local name=$1_$2_$rate
        fit "method=$1" "method.encode_after=$2" "train.lr=$rate" train.steps=100 "output_dir=tuning/$name"
        install -Dm644 "tuning/$name/training.json" "runs/tuning/$name.json"
    done
}

codecs() {
    local all=(task=hotpotqa task.path=data/hotpotqa.json task.passages=6 "$@"
        store.codec=null,fp8,int8,int4,int2 output_dir=runs/codecs)
    untimed method=driftblend method.match=chunks "${all[@]}"
    untimed method=cacheblend "${all[@]}"
    # The same requests, after a history that is a prefix of them: the codec's error alone.
    untimed method=prefix task.history=same "${all[@]}"
}

first_core() {
    judge_small task=hotpotqa task.path=data/hotpotqa.json task.offset=50 task.passages=6
    judge_small task=2wiki task.path=data/2wiki.json task.passages=6
    judge_small task=musique task.path=data/musique.jsonl task.passages=4
    judge task=2wiki task.path=data/2wiki.json task.passages=4 model=smollm2-360m

    codecs task.offset=50 task.limit=24
}

second_core() {
    local all=("${xquad[@]}" task.limit=32 output_dir=runs/methods)
    untimed method=reposition,cacheblend,cacheblend_paper,cacheblend_lmcache,cacheblend_authors "${all[@]}"
    untimed method=epic,prophetkv,a3,random,oracle,no_context "${all[@]}"
    untimed method=prompt_cache,ape,prefix,pie,pie_conflict,pie_ignore,full,driftblend "${all[@]}"
    untimed method=reposition method.encode_after=prefix,background "${all[@]}"
    untimed method=driftblend_uncorrected "${all[@]}"
    untimed method=prophetkv method.ratio=0.25 "${all[@]}"
    untimed method=driftblend method.ratio=0.05 "${all[@]}"

    local agent=(task=agent_edit task.limit=38 "${disk[@]}" output_dir=runs/edits)
    local code=(task=code_edit task.path=data/crosscodeeval.jsonl task.max_tokens=600 task.max_new_tokens=24
        task.limit=16 "${disk[@]}" output_dir=runs/edits)
    untimed method=prefix,pie,cacheblend "${agent[@]}"
    untimed method=driftblend method.match=edits "${agent[@]}"
    untimed method=pie "${code[@]}"
    untimed method=driftblend method.match=edits "${code[@]}"

    untimed method=reposition "${main[@]}"
    codecs task.offset=74 task.limit=26
}

# This makes the weights that the package ships. The jobs below use the package's copy.
python "$paper/mixture.py" data "$mixture"
train distilled

# Each rival at its authors' context and rate, then after the background at several rates.
tune kv_packet nothing 0.001
tune kv_packet background 0.001 0.003 0.01
tune sempic nothing 0.0005
tune sempic background 0.0005 0.0015
tune cacherepair nothing 0.0003
tune cacherepair background 0.0001 0.0003 0.001
train cacherepair method.encode_after=background train.lr=0.0001

trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
first_core >first.log 2>&1 &
first=$!
second_core
wait $first || { tail first.log; exit 1; }

# Timings, alone on the machine.
timed=("${xquad[@]}" task.limit=3 output_dir=runs/timed)
run method=reposition,prompt_cache,ape,pie,epic,a3,cacheblend "${timed[@]}"
run method=prophetkv method.ratio=0.15,0.25 "${timed[@]}"
run method=driftblend method.ratio=0.05,0.15 "${timed[@]}"
run method=prefix,prompt_cache,cacheblend,pie "${main[@]}"
chunkreuse-benchmark --repeats 7 --json runs/benchmark.json
chunkreuse-benchmark --cases distilled driftblend reposition --ratio 0.15 0 --repeats 10 --json runs/benchmark_distilled.json

# texts.jsonl stays behind: it holds the data sets' text.
rm -rf "$records" && mkdir "$records"
(cd runs && cp --parents benchmark*.json {training,tuning}/*.json ./*/*/{summary.json,records.jsonl} "$records")
