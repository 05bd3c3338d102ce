# Turns the figures of contrib/compare into its tables. The lines of input are:
#   suite NAME
#   ours|theirs ROUND POINT VALUE UNIT   POINT is TEST/SIZE, or - for the only figure of a run
#   failed SIDE
#   end NAME TARGET                      those runs are over
#   most TEST VALUE                      what ours may not exceed in that test, in its own unit
#   alone POINT VALUE UNIT               a figure that has no rival
#   mean TARGET                          for the geometric mean of the suite

BEGIN {
    # Between neighbouring sizes, a loss of more than this share is a dip.
    DIP = 0.2
}

# Sorts list[1..rounds].
function median(list,    i, j, held) {
    for (i = 2; i <= rounds; i++)
        for (j = i; j > 1 && list[j - 1] > list[j]; j--) {
            held = list[j]; list[j] = list[j - 1]; list[j - 1] = held
        }
    return (list[int((rounds + 1) / 2)] + list[int(rounds / 2) + 1]) / 2
}

# How many times better a is than b. More is better only of a rate.
function gain(a, b, unit) {
    if (a <= 0 || b <= 0) return 0
    return unit ~ /\/s$/ ? a / b : b / a
}

function typical(side, point,    round, list) {
    for (round = 1; round <= rounds; round++) list[round] = figure[side, round, point]
    return median(list)
}

function with_unit(value, unit) {
    return sprintf(value >= 1000 ? "%.0f %s" : value >= 10 ? "%.1f %s" : "%.3f %s", value, unit)
}

function size_of(point) {
    sub(/.*\//, "", point)
    return point + 0
}

function print_row(name, point, target,    round, list, ratio, is_short, test, spread) {
    for (round = 1; round <= rounds; round++)
        list[round] = gain(figure["ours", round, point], figure["theirs", round, point], units[point])
    ratio = median(list)
    is_short = target != "-" && ratio < target + 0
    test = substr(point, 1, index(point, "/") - 1)
    if (test in most) {
        target = "<=" most[test]
        is_short = typical("ours", point) > most[test]
    }
    spread = ratio > 0 ? sprintf("(%.2f-%.2f)", list[1], list[rounds]) : ""
    if (!rows++) printf "\n%-34s %14s %14s %7s %-15s %6s\n", suite, "ours", "theirs", "ratio", "(range)", "target"
    printf "%-34s %14s %14s %7s %-15s %6s%s\n", name, with_unit(typical("ours", point), units[point]),
        with_unit(typical("theirs", point), units[point]), spread ? sprintf("%.2f", ratio) : "-", spread,
        target, is_short ? "  short" : ""
    short += is_short
    if (ratio <= 0) return
    log_sum += log(ratio)
    logs++
    if (worst_name == "" || ratio < worst) { worst = ratio; worst_name = name }
}

# The bandwidth at one size over that at another, within each run.
function step(side, from, to,    round, list, factor) {
    factor = units[to] ~ /\/s$/ ? 1 : size_of(to) / size_of(from)
    for (round = 1; round <= rounds; round++)
        list[round] = factor * gain(figure[side, round, to], figure[side, round, from], units[to])
    return median(list)
}

# A threshold is misplaced if the longer message has less bandwidth, or takes less time.
function note_dip(name, from, to,    ours, growth) {
    ours = step("ours", from, to)
    growth = size_of(to) / size_of(from)
    if (growth > 1 && (ours < 1 - DIP || growth / ours < 1 - DIP))
        dips = dips sprintf("%s: %s from %d to %d B: bandwidth x%.2f, theirs x%.2f\n",
            ours < 1 ? "dip" : "jump", name, size_of(from), size_of(to), ours, step("theirs", from, to))
}

function end_suite(    mean, is_short) {
    if (logs) {
        mean = exp(log_sum / logs)
        is_short = mean < mean_target
        printf "%s%d of %d rows short; geometric mean %.2f%s; worst %.2f, %s\n", dips, short, rows, mean,
            mean_target ? " (target " mean_target (is_short ? ", short)" : ")") : "", worst, worst_name
    }
    if (short || is_short) status = 1
    rows = short = logs = log_sum = mean_target = 0
    dips = worst_name = ""
}

$1 == "suite" { end_suite(); suite = $2 }
$1 == "mean" { mean_target = $2 }
$1 == "most" { most[$2] = $3 + 0 }
$1 == "alone" { printf "%s%-34s %14s\n", lone_figures++ ? "" : "\n" suite "\n", $2, with_unit($3, $4); runs++ }
$1 == "failed" { failure = $2 }

$1 == "ours" || $1 == "theirs" {
    if (NF != 5 || $4 !~ /^-?[0-9]/) { print; next }
    if (!($3 in units)) points[++point_count] = $3
    figure[$1, $2, $3] = $4 + 0
    units[$3] = $5
    rounds = $2 + 0
}

$1 == "end" {
    runs++
    if (failure || !point_count) {
        print $2 " did not run" (failure ? ": " failure " failed" : "")
        status = 1
    } else for (i = 1; i <= point_count; i++) {
        transports = substr($2, 1, index($2, "/"))
        print_row(points[i] == "-" ? $2 : transports points[i], points[i], $3)
        if (suite == "heap" && i > 1) note_dip($2, points[i - 1], points[i])
    }
    failure = point_count = 0
    split("", units)
    split("", figure)
    fflush()
}

END {
    end_suite()
    if (!runs) print "no run has such a name"
    exit runs ? status : 2
}
