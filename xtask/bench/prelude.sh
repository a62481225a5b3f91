# What the commands of rows.toml may use. They run in bash, and need jq and curl.
set -eu -o pipefail
unset BASH_ENV
# Paths may hold spaces.
IFS=

moe() { "$moe" "$@" --backend cpu --threads "$threads"; }

# The values of these keys in a JSON object, on one line.
keys() { jq -r '[.[$ARGS.positional[]]] | join(" ")' --args "$@"; }

speed() { moe bench --repetitions "${REPEAT:-1}" --json "$@" | keys prefill_tok_s decode_tok_s; }

# llama_speed FOLDER FILE ARGUMENT...: the same from a llama-bench.
llama_speed() {
    "$1/llama-bench" -t "$threads" -r "${REPEAT:-1}" -o json -m "${@:2}" | sed -n 's/.*"avg_ts": \([0-9.]*\).*/\1/p' | paste -s
}

# A model of the `tiny` recipe with a long context, as `out`, after as little training as can be.
untrained() {
    moe train tiny -o out --steps 1 --set data.batch=1 --set validation.final_rows=1 \
        --set model.max_position_embeddings=32768 "$@"
    rm -r out/training
}

# Starts a server on $PORT, and stops it when the row ends. Waiting for it is what counts its memory.
start() {
    "$@" --host 127.0.0.1 --port "$PORT" >&2 &
    trap "kill $!; wait" EXIT
    until curl --silent --fail --noproxy '*' --output /dev/null "127.0.0.1:$PORT/health"; do
        kill -0 $!
        sleep 0.02
    done
}

serve() { start "$moe" serve --backend cpu --threads "$threads" "$@"; }

# llama_serve FOLDER FILE SLOTS
llama_serve() { start "$1/llama-server" -t "$threads" -m "$2" -np "$3" -c $(($3 * 512)) "${@:4}"; }

load() { python3 "$root/moe-serve/scripts/load.py" "http://127.0.0.1:$PORT/v1" "$@"; }

# ask BODY: one chat completion.
ask() {
    curl --silent --show-error --fail --noproxy '*' --json "$1" "127.0.0.1:$PORT/v1/chat/completions"
}

# torch PYTHON JOB ARGUMENT...
torch() { RAYON_NUM_THREADS=$threads OMP_NUM_THREADS=$threads "$1" "$root/xtask/bench/peers.py" "${@:2}"; }
