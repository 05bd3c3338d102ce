# The suites of contrib/compare, which defines `pairs` and the variables. A function that is given
# to `pairs` runs one side once, and prints each figure as NAME VALUE UNIT.
# shellcheck shell=bash disable=SC2154

# on SIDE COMMAND...: with that side's libucp.
on() {
    local preload=
    [[ $1 == theirs ]] || preload=$library
    timeout --foreground -k 3 120 env LD_PRELOAD="$preload" "${@:2}"
}

# with_server FUNCTION ARG...: calls it with `server`, and then with `client`. Both see $port.
with_server() {
    local port=$((10000 + RANDOM % 20000)) server tries
    "$1" server "${@:2}" > /dev/null &
    server=$!
    for ((tries = 0; tries < 1000; tries++)); do
        grep -qs ":$(printf %04X "$port") [0-9A-F:]* 0A " /proc/net/tcp /proc/net/tcp6 && break
        sleep 0.01
    done
    "$1" client "${@:2}" && wait "$server"
}

# perftest_end ROLE SIDE PROGRAM FLAG...
perftest_end() {
    local cpu=${cpus%,*} host=()
    [[ $1 == server ]] || cpu=${cpus#*,} host=(127.0.0.1)
    [[ " $* " != *" -T "* ]] || cpu=$cpus
    on "${@:2}" -p "$port" -c "$cpu" "${host[@]}"
}

# perftest SIDE PROGRAM TEST SIZE ITERATIONS FLAG...
perftest() {
    with_server perftest_end "$1" "$2" -t "$3" -s "$4" -n "$5" -w $(($5 / 10)) -f -v "${@:6}" |
        awk -F, -v test="$3" -v size="$4" 'NF > 1 { rate = $NF } END {
            if (rate + 0 <= 0) exit 1
            if (test ~ /_lat$/) print "-", 1e6 / rate, "us"
            else if (size <= 8) print "-", rate / 1e6, "M/s"
            else print "-", rate * size / 1048576, "MiB/s" }'
}

stock_perftest() {
    perftest "$1" "$ucx/bin/ucx_perftest" "${@:2}"
}

# rows FUNCTION: each line of input has transports, test, size, iterations, target and flags.
rows() {
    local transports test size iterations goal flags
    while read -r transports test size iterations goal flags; do
        # shellcheck disable=SC2086
        pairs "$transports/$test/$size${flags:+/${flags// /}}" "$goal" \
            "$1" "$test" "$size" "$iterations" $flags
    done
}

suite_perftest() {
    rows stock_perftest <<'ROWS'
sm   tag_lat      8         1000000  1.1
all  tag_lat      8         1000000  1.1
sm   tag_lat      1024      400000   1.3
sm   tag_lat      8192      50000    2.5
sm   tag_bw       8         3000000  2
sm   tag_bw       8192      100000   3
sm   tag_bw       65536     30000    1.8
sm   tag_bw       1048576   3000     1.5
sm   tag_bw       16777216  150      1.5
sm   ucp_am_lat   8         1000000  1.1
sm   ucp_am_bw    8         3000000  2
sm   ucp_put_lat  8         1000000  0.95
sm   ucp_put_bw   1048576   5000     0.95
sm   ucp_fadd     8         3000000  1.2
tcp  tag_lat      8         30000    1.05
tcp  tag_bw       8         100000   5
tcp  tag_bw       65536     6000     2.5
tcp  tag_bw       1048576   500      3
tcp  ucp_get      1048576   500      2
ROWS
}

# With -T 2, the four threads share the two processors.
suite_modes() {
    rows stock_perftest <<'ROWS'
sm   tag_lat      8         20000    1  -E sleep
sm   tag_bw       8         1000000  1  -E sleep
sm   tag_bw       1048576   2000     1  -E sleep
tcp  tag_lat      8         10000    1  -E sleep
tcp  tag_bw       65536     4000     1  -E sleep
sm   tag_lat      8         500000   1  -I
sm   tag_lat      8         500000   1  -M multi
sm   tag_bw       8         2000000  1  -M multi
sm   ucp_am_bw    8         2000000  1  -M multi
tcp  tag_lat      8         20000    1  -M multi
sm   ucp_put_bw   8         5000000  1  -T 2
ROWS
}

safe_or_c() {
    if [[ $1 == ours ]]; then
        perftest theirs "$built/bin/uct_perftest" "${@:2}"
    else
        stock_perftest ours "${@:2}"
    fi
}

# Both loops take one timestamp an iteration and leave the bytes alone. ucx_perftest posts all its
# receives on one buffer, which safe Rust cannot, so long messages go one at a time in both.
suite_rust() {
    rows safe_or_c <<'ROWS'
sm   tag_lat      8         1000000  0.95
sm   tag_lat      8192      100000   0.95
sm   tag_bw       8         5000000  0.95  -O 32
sm   tag_bw       1048576   3000     0.95  -O 1
sm   ucp_am_lat   8         1000000  0.95
sm   ucp_am_bw    8         5000000  0.95  -O 32
sm   ucp_put_lat  8         1000000  0.95
sm   ucp_fadd     8         5000000  0.95  -O 1
tcp  tag_lat      8         30000    0.95
ROWS
}

read -ra sweep <<< "-t ${MILLISECONDS:-40} ${SIZES:-}"

suite_heap() {
    local transports test
    for transports in sm tcp; do
        for test in pingpong exchange stream duplex; do
            pairs $transports/$test 0.95 on "$programs/heap" $test "${sweep[@]}"
        done
    done
    echo "mean 1.5"
}

under_mpi() {
    local preload=
    [[ $1 == theirs ]] || preload=$library
    PRELOAD=$preload NETWORK=host SPIN=1 LIMIT=120 \
        "$root/contrib/mpi-run" openmpi "$UCX_TLS" "$programs/mpi" "${@:2}"
}

suite_mpi() {
    local transports
    for transports in sm tcp; do
        pairs $transports/pingpong 0.95 under_mpi pingpong "${sweep[@]}"
        pairs $transports/window 1.5 under_mpi window "${sweep[@]}"
        pairs $transports/allreduce 0.95 under_mpi allreduce "${sweep[@]}"
    done
}

# pingpong_end ROLE FLAG...
pingpong_end() {
    local cpu=${cpus%,*} peer=(-B "$port")
    [[ $1 == server ]] || cpu=${cpus#*,} peer=(-P "$port" 127.0.0.1)
    timeout --foreground -k 3 120 taskset -c "$cpu" fi_pingpong "${@:2}" "${peer[@]}"
}

# fi_pingpong prints two decimals, so the bandwidth is the more exact figure of a fast run.
libfabric_or_ours() {
    if [[ $1 == ours ]]; then
        stock_perftest "$@"
    else
        with_server pingpong_end -p "${UCX_TLS/sm/shm}" -e rdm -m tagged -S "$3" -I "$4" |
            awk -v size="$3" 'END { if ($6 + 0 <= 0) exit 1; print "-", ($6 > $7 ? size / $6 : $7), "us" }'
    fi
}

suite_libfabric() {
    rows libfabric_or_ours <<'ROWS'
sm   tag_lat      8         500000   -
sm   tag_lat      1024      300000   -
sm   tag_lat      8192      100000   -
sm   tag_lat      1048576   1500     -
tcp  tag_lat      8         30000    -
tcp  tag_lat      8192      30000    -
tcp  tag_lat      1048576   1000     -
ROWS
}

suite_scale() {
    local transports
    printf 'most %s\n' "total 16" "progress_growth 1.2" "latency_growth 1.2"
    for transports in sm tcp; do
        pairs $transports/idle - on "$programs/idle"
        pairs $transports/mesh - on "$programs/mesh"
    done
    pairs sm/match - on "$programs/match"
}

suite_floor() {
    "$programs/floor" "${sweep[@]}" | sed 's/^/alone /'
}
