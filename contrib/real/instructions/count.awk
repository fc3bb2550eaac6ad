# Reads callgrind's uncompressed output. Prints the instructions that were collected outside the verbs library and
# whatever that called, and the calls into it, both for each of `messages`.
/^summary:/ { total += $2 }
/^ob=/ { inside = /libibverbs/ }
/^cob=/ { entering = !inside && /libibverbs/ }
/^calls=/ {
    split($1, word, "=")
    getline
    if (entering) { calls += word[2]; verbs += $NF }
    entering = 0
}
END { printf "%.0f %.2f\n", (total - verbs) / messages, calls / messages }
