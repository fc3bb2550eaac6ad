//! `rucx status` on the processes of `stuck.c`, and `UCX_EXIT_ON_PEER_LOSS`. A case that is not
//! isolated asks only processes of its own.

use super::shell::{CASE, Case};

/// `start NAME ...` sets `$NAME` to the process's id. `await PATTERN ...` asks until the output
/// matches, and shows that.
macro_rules! script {
    ($script:literal) => {
        concat!(
            r#"
ln "$(dirname "$(readlink rucx)")/libcapi.so" libucp.so.0
cc -o stuck -I"$TESTS/../../../capi/include" "$TESTS/stuck.c" libucp.so.0 -Wl,-rpath,"$PWD"
trap 'kill -9 $started 2>/dev/null || :' EXIT
trap exit TERM
start() { $within ./stuck "$@" >$1.log 2>&1 & eval $1=$!; started="$started $!"; }
ready() { for who; do until [ -e $who.ready ]; do ! grep failed: $who.log || exit 1; sleep 0.02; done; done; }
await() {
    pattern=$1; shift
    for try in $(seq 300); do rucx status "$@" >said 2>&1 || :; grep -Eq "$pattern" said && break; sleep 0.1; done
    cat said
}
fails() { code=0; "$@" || code=$?; echo "status $code"; }
"#,
            $script
        )
    };
}

const ISOLATED: Case = Case { isolated: true, ..CASE };

pub const CASES: &[Case] = &[
    Case {
        name: "a_deadlock_of_long_sends_is_a_cycle",
        script: script!(
            r#"start a b send:5:4000000 recv:7:64 send:9:16 spin; start b a sync:6:32 recv:8:64 sleep
            await ^Cycle --all | sed "s/pid $a\b/A/g; s/pid $b\b/B/g"
            rucx status --json $a $b | tr -d ' \n' | sed "s/\[$a,$b\]/[A,B]/"; echo
            rucx status --prometheus $a"#
        ),
        says: &[
            "^A: stuck on *, rucx ",
            r#"worker 0x* "a" makes progress calls"#,
            r#"worker 0x* "b" sleeps until an event"#,
            "  B  ready  posix/memory (am*credit * B out, * B in  sent 3 messages (4000024 B), received 2 (40 B)",
            " s  4000000 B  send to B, tag 0x5 * waits for the peer to receive it",
            " s  32 B  synchronous send to A, tag 0x6 * waits for the peer to receive it",
            " s  64 B * receive, tag 0x7 * waits for a message",
            "16 B * from A, tag 0x9 * nearly matches the receive, tag 0x8: it differs in the bits 0x1",
            "A waits for B, for * s: send, tag 0x5",
            "^Cycle: A -> B -> A$",
            r#"{"cycles":[[A,B]],*"nearly_matches":{"differs_in":"thebits0x1","request":0}"#,
            "^# TYPE rucx_sent_bytes_total counter",
            r#"^rucx_sent_bytes_total{pid="*",program="stuck",worker="0x*"} 4000024$"#,
            "^rucx_waiting_requests{*} 2$",
        ],
        ..ISOLATED
    },
    Case {
        name: "it_answers_whatever_its_owner_does",
        script: script!(
            r#"start a a recv:1 compute; start b b recv:2 read block; start c c recv:3 send:4 callback:4
            start d d pack; start e e probe:5; ready a b c d e
            await 'probe, tag' $e; await 'a" has made no' $a; kill $a; await 'b" has made no' $b; await 'c" has made no' $c
            rucx status $d"#
        ),
        says: &[
            r#""a" has made no progress call for * s: it computes"#,
            "receive, tag 0x1 ",
            "receive, tag 0x2 ",
            "stream receive from pid ",
            r#""c" has made no progress call for "#,
            "receive, tag 0x3 ",
            r#""d" has been inside one call of rucx"#,
            "probe, tag 0x5 ",
        ],
        ..ISOLATED
    },
    Case {
        name: "an_age_does_not_begin_with_the_first_question",
        script: script!(
            r#"ages() { rucx status $a | awk -v most=$(($(date +%s) - $1 + 1)) -v least=$2 -v what="$3" \
                '/waits for [at]/ && $0 ~ what { print ($1 >= least && $1 <= most ? "right" : "wrong"), $0 }'; }
            first=$(date +%s); start a a recv:1 sync:2 go recv:3 sync:4 block; ready a; sleep 3
            second=$(date +%s); rm a.ready; touch a.go; ready a
            ages $first 1 '0x[12] '; ages $second 0 '0x[34] '"#
        ),
        says: &["^right *0x1 ", "^right *0x2 ", "^right *0x3 ", "^right *0x4 ", "!wrong"],
        ..ISOLATED
    },
    Case {
        name: "a_sender_without_credit_waits_for_its_receiver",
        script: script!(
            r#"export UCX_MAX_UNEXPECTED=64K UCX_TLS=tcp; start a b go send:1:1000:2000 flush poll; start b a block
            ready a b; touch a.go; await 'shows no wait.*has made no' $a $b; await 'flush.*credit' $a"#
        ),
        says: &[
            "tcp/lo (am*credit 0 B out",
            "1000 B  send to pid *, tag 0x1, and 255 behind it  waits for credit",
            "flush toward * waits for credit",
            "unmatched messages, in * of the 65536 bytes",
            "shows no wait for a peer, and has made no progress call",
            "!ycle",
        ],
        ..ISOLATED
    },
    Case {
        name: "a_million_requests_make_a_short_answer",
        script: script!(
            r#"start a a recv:2000:8:1000000 sync:1:0:100000 block; ready a; rucx status $a
            [ $(rucx status --json $a | wc -c) -lt 500000 ]"#
        ),
        says: &["over 116384 waiting requests:", "and 116368 more"],
        ..ISOLATED
    },
    Case {
        name: "each_process_that_cannot_answer_gets_its_reason",
        script: script!(
            r#"start a b clone sync:1 poll; start b a block; ready a b; kill -STOP $b
            await 'gives no answer' $a $b; kill -CONT $b; rucx status $b >/dev/null
            fails rucx status $$ 4000000 $(cat a.child); fails rucx status; fails rucx status --timeout 0 $a
            start c c fork block; ready c; echo child: $(rucx status $(cat c.child) 2>&1)"#
        ),
        says: &[
            "rucx: process * is stopped; continue it with `kill -CONT",
            "  pid * gives no answer: process * is stopped",
            "has no worker of rucx; if it is a launcher or a script",
            "there is no process 4000000; ",
            "holds the mailbox of process ",
            "child: *has loaded a libucp, but has no worker of rucx",
            "status 1",
            "required arguments were not provided",
            "give a number of seconds above 0",
        ],
        ..ISOLATED
    },
    Case {
        name: "a_forged_mailbox_is_not_believed",
        script: script!(
            r#"touch file; start a forge 2 file '{}'; start b forge 99 pipe '{}'; start c forge 2 pipe '{"pid": "\u001b[2J"}'
            ready a b c; fails rucx status $a $b $c; [ ! -s file ]"#
        ),
        says: &[
            "gives no answer of rucx's: its descriptors are not those of a mailbox",
            "its answers have version 99, and this command reads version 2; ask with",
            "gives no answer of rucx's: invalid type",
            "!\x1b",
            "status 1",
        ],
        ..ISOLATED
    },
    Case {
        name: "another_user_may_not_ask",
        script: script!(
            r#"other() { setpriv --reuid 54321 --regid 54321 --clear-groups /proc/self/fd/3 "$@" 3<rucx; }
            need other --version; start a a recv:1 block; ready a; fails other status $a"#
        ),
        says: &["belongs to user root; ask as that user", "status 1", "!receive"],
        ..CASE
    },
    Case {
        name: "a_container_is_asked_from_outside_and_its_text_stays_text",
        script: script!(
            r#"printf '#!/bin/sh\nprintf "h\\"\\\\\\\\\\033[2J" >/proc/sys/kernel/hostname; exec "$@"' >boxed
            export WORKER="$(printf 'w\033[2J\nforged')" UCX_TLS=posix
            within='unshare -Urnupf --mount-proc sh boxed'; start a a recv:1 block; ready a
            rucx status --all; rucx status --all --json; rucx status --all --prometheus"#
        ),
        says: &[
            r#"stuck on h"\\u{1b}[2J, pid 1 in its container"#,
            r#""w\u{1b}[2J\nforged""#,
            r#"peer="h\"\\?[2J:1""#,
            "receive, tag 0x1 ",
            "!\x1b",
            "!^forged",
        ],
        ..ISOLATED
    },
    Case {
        name: "askers_that_flood_or_stop_hold_up_nobody",
        script: script!(
            r#"start a b go leave; start b a poll; ready a b
            bell=/proc/$a/fd/$(ls -l /proc/$a/fd | sed -n 's/.*rucx-status-[0-9]*-\([0-9]*\).*/\1/p')
            exec 4<>$bell; head -c 60000 /dev/zero >&4
            rucx status --watch --interval 0.01 $a >stopped & sleep 0.1; kill -STOP $!
            rucx status --watch --json --interval 0.05 $a >rounds 2>&1 & watcher=$!
            until [ $(grep -c '"name":"a"' rounds) -ge 3 ]; do sleep 0.05; done
            touch a.go; wait $a; fails wait $watcher; tail -n 1 rounds
            rucx status --watch --interval 0.01 $b | head -n 1"#
        ),
        says: &["status 0", "stuck on "],
        ..ISOLATED
    },
    Case {
        name: "a_lost_peer_is_counted_and_on_request_ends_the_process",
        script: script!(
            r#"start a b recv:1 poll; start b a block; ready a b; kill -9 $b; await history $a
            rucx status --prometheus $a; export UCX_EXIT_ON_PEER_LOSS=y UCX_LOG_LEVEL=fatal
            for it in posix:compute tcp:block tcp:poll posix:sleep; do
                export UCX_TLS=${it%:*}; rm -f c.* d.*; start c d recv:1 ${it#*:}; start d c block; ready c d; kill -9 $d
                fails wait $c >ended; echo $it $(cat ended c.log) | sed "s/:$d /:D /"
            done"#
        ),
        says: &[
            "1 connection made, 0 failed, 1 lost",
            " s ago  lost peer * on posix/memory",
            "^rucx_peers_lost_total{*} 1$",
            "^rucx_received_messages_total{*} 1$",
            "posix:compute status 69 *FATAL ending this process, as UCX_EXIT_ON_PEER_LOSS asks: lost peer *:D on posix",
            "tcp:block status 69 *lost peer *:D on tcp/lo: ",
            "tcp:poll status 69 ",
            "posix:sleep status 69 ",
        ],
        ..ISOLATED
    },
    Case {
        name: "a_peer_that_leaves_in_good_order_is_not_lost",
        script: script!(
            r#"export UCX_EXIT_ON_PEER_LOSS=y UCX_TLS
            for UCX_TLS in posix tcp; do
                for it in leave:block 'close block:close block'; do
                    rm -f a.* b.*; start a b ${it%:*}; start b a ${it#*:}; ready b
                    await '^rucx_peers\{.* 0$' --prometheus $b | grep -c '^rucx_peers\(_lost_total\)*{.* 0$'
                done
                for try in $(seq 10); do rm -f a.* b.*; start a b leave; start b a leave; wait $a; wait $b; done
            done >counts; tr -d '\n' <counts; echo; [ -z "$(cat a.log b.log)" ]"#
        ),
        says: &["^2222$"],
        ..ISOLATED
    },
];
