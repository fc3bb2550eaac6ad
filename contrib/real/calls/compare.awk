# Compares the transcripts of UCX and of rucx, seed by seed. On a seed where UCX itself breaks a rule, rucx need only
# keep the rules. It fails if that is more than one seed in 20, since little would then have been compared.
{
    library = FILENAME == ARGV[1] ? "ucx" : "rucx"
    text[library, $1, ++lines[library, $1]] = $0
    if ($2 == "!" && !((library, $1) in broken)) broken[library, $1] = $0
    if ($0 ~ /^[0-9]+ the run ends$/) ended[library, $1] = 1
}

function fail(why) {
    if (failures++ < 10) print "seed " seed ": " why
}

END {
    for (seed = first; seed < first + seeds; seed++) {
        if (("rucx", seed) in broken) {
            fail("on rucx: " broken["rucx", seed])
        } else if (!ended["rucx", seed]) {
            fail("the run does not end on rucx")
        } else if (("ucx", seed) in broken || !ended["ucx", seed]) {
            excuses[unmatched++] = "seed " seed " has no reference, since on UCX: " broken["ucx", seed]
        } else {
            for (line = 1; line <= lines["ucx", seed] && text["ucx", seed, line] == text["rucx", seed, line]; line++) compared++
            if (line <= lines["ucx", seed]) fail("\n    UCX:  " text["ucx", seed, line] "\n    rucx: " text["rucx", seed, line])
        }
    }
    for (excuse = 0; excuse < unmatched && (!failures || excuse < 3); excuse++) print excuses[excuse]
    printf "%d lines are equal, %d seeds fail, and %d have no reference\n", compared, failures, unmatched
    exit failures || unmatched > int((seeds + 19) / 20)
}
