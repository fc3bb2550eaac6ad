//! `rucx info`, and through it the sources of the settings.

use std::{env, fs};

use libtest_mimic::Failed;
use ucs::Settings;

use crate::shell::{CASE, Case};

pub const CASES: &[Case] = &[
    Case {
        name: "each_place_of_ucx_conf_overrides_the_one_before",
        script: r#"mkdir -p prefix/bin prefix/etc/ucx site work
            ln $(readlink rucx) prefix/bin/rucx || cp rucx prefix/bin/rucx
            conf() { dir=$1; shift; printf 'UCX_%s\r\n' "$@" > $dir/ucx.conf; }
            conf prefix/etc/ucx IB_SL=1 IB_GID_INDEX=1
            conf . IB_GID_INDEX=2 IB_TRAFFIC_CLASS=2
            conf site IB_TRAFFIC_CLASS=3 RC_RETRY_COUNT=3
            conf work RC_RETRY_COUNT=4 MAX_RNDV_RAILS=nonsense
            cd work; UCX_CONFIG_DIR=$HOME/site UCX_MAX_RNDV_RAILS=5 ../prefix/bin/rucx info -c
            rm -r ../prefix"#,
        says: &[
            "^UCX_IB_SL=1 *# /*/prefix/etc/ucx/ucx.conf:1$",
            "^UCX_IB_GID_INDEX=2 *_before/ucx.conf:1$",
            "^UCX_IB_TRAFFIC_CLASS=3 */site/ucx.conf:1$",
            "^UCX_RC_RETRY_COUNT=4 *# ./ucx.conf:1$",
            "^UCX_MAX_RNDV_RAILS=5 *# environment",
            "^UCX_RC_SRQ=y *# default$",
            "!WARN ",
        ],
        ..CASE
    },
    Case {
        name: "its_output_serves_as_a_ucx_conf",
        script: "export UCX_TLS='RC, tcp' UCX_RNDV_THRESH=intra:1.5k UCX_LOG_FILE='a #b'
            ucx_info -c > before; rucx info -c > c; rucx info -f -C > f
            unset UCX_TLS UCX_RNDV_THRESH UCX_LOG_FILE
            for form in c f; do cp $form ucx.conf; ucx_info -c | cmp - before; done; cat before",
        says: &["^UCX_TLS=rc,tcp$", "^UCX_RNDV_THRESH=intra:1536,inter:auto$"],
        ..CASE
    },
    Case {
        name: "bad_settings_end_with_status_2",
        script: "mock ib; UCX_IB_SL=low rucx info -p || echo $?
            head -c 1048576 /dev/zero | tr '\\0' '\\n' > ucx.conf; rucx info -c -F RC_SRQ
            echo >> ucx.conf; rucx info -c",
        status: 2,
        says: &[
            "^rucx: UCX_IB_SL=low is not valid; use a whole number from 0 to 15",
            "^2$",
            "^UCX_RC_SRQ=y",
            "ucx.conf is larger than 1 MiB",
        ],
        ..CASE
    },
    Case {
        name: "a_job_script_for_ucx_runs_in_silence",
        script: "mock ib; export UCX_MEMTYPE_CACHE=n UCX_RC_MLX5_TM_ENABLE=y UCX_HOME=/opt/ucx
            UCX_TLS=rc_x,sysv,cuda_copy,knem,self UCX_NET_DEVICES=MOCK1 rucx info -p -e -u t -P inter",
        says: &["!WARN", "flags -- posix/memory", "lane[1]:  1:rc_verbs/mock1:1 am rndv$", "!flags*mock0"],
        ..CASE
    },
    Case {
        name: "a_value_that_cannot_be_honoured_gives_way_with_one_warning",
        script: "mock ib; export UCX_TLS=rc,ud,sm,^cuda_ipc UCX_RC_RETRY_COUNT=100
            UCX_RC_RNR_RETRY_COUNT=inf UCX_IB_PKEY=ffff UCX_NET_DEVICES='mock[0-1]:1' \
                rucx info -c -p -e -P inter > said 2>&1
            cat said; echo warnings: $(grep -c 'rucx WARN' said)
            UCX_LOG_LEVEL=TRACE_DATA rucx info -c -F LOG_LEVEL",
        says: &[
            "WARN  UCX_TLS=rc,ud,sm,^cuda_ipc is taken as `rc,ud,sm`",
            "WARN  UCX_RC_RETRY_COUNT=100 is taken as `7`",
            "^warnings: 2$",
            "^UCX_RC_RNR_RETRY_COUNT=7 ",
            "^UCX_IB_PKEY=0xffff ",
            "^UCX_LOG_LEVEL=debug ",
            "flags -- rc_verbs/mock0:1",
            "flags -- rc_verbs/mock1:1",
            "lane[1]:*rc_verbs/mock",
        ],
        ..CASE
    },
    Case {
        name: "a_setting_of_a_transport_that_is_not_used_stops_nothing",
        script: "mock efa; export UCX_RC_TIMEOUT=soon UCX_DC_MLX5_SL=low; rucx info -e -P inter
            UCX_TLS=sm UCX_IB_PKEY=none UCX_TCP_PORT_RANGE=any rucx info -e -P intra",
        says: &["WARN  UCX_RC_TIMEOUT=soon is not valid", "lane[0]:*srd/", "lane[0]:*posix/"],
        ..CASE
    },
    Case {
        name: "each_transport_has_its_own_path_settings",
        script: "mock ib; export UCX_UD_PKEY=0x1234 UCX_RC_VERBS_PATH_MTU=2048 UCX_IB_PATH_MTU=1024
            rucx info -c -d -t rc_verbs | sed 's/^/rc /'; rucx info -d -t ud_verbs
            UCX_UD_PKEY=auto rucx info -d -t ud_verbs | sed 's/^/ud /'",
        says: &[
            "^rc UCX_UD_PKEY=0x1234 ",
            "!^rc # Cannot use",
            "^# Cannot use ud_verbs/mock0:1: *0x1234",
            "^rc #*MTU: 2048",
            "^ud #*MTU: 1024",
        ],
        ..CASE
    },
    Case {
        name: "avoiding_ud_leaves_rc_its_way_to_connect",
        script: "mock ib; UCX_TLS=^ud UCX_NET_DEVICES=mock0:1 rucx info -e -P inter",
        says: &["lane[0]:*ud_verbs/mock0:1 aux", "lane[1]:*rc_verbs/mock0:1 am", "!WARN"],
        ..CASE
    },
    Case {
        name: "what_a_job_would_miss_is_said_once",
        script: "said() { env \"$@\" rucx info -p -e -P intra 2>&1 | grep WARN | cat -n; }
            said UCX_TLS=^posix; said UCX_NET_DEVICES=lo,absent7; said UCX_TCP_KEEPIDLE=1s
            said UCX_NET_DEVICES=lo,absent8 UCX_WARN_INVALID_CONFIG=n UCX_TCP_KEEPIDLE=10s
            mock ib; said UCX_IB_PKEY=1234",
        says: &[
            " 1\t*UCX_TLS=^posix leaves rucx no shared memory",
            " 1\t*there is no device absent7",
            " 1\t*UCX_TCP_KEEPIDLE=1s has no effect in rucx; use UCX_KEEPALIVE_INTERVAL",
            " 1\t*no RDMA device is used: mock0:1: UCX_IB_PKEY=0x1234 is not in its table",
            "! 2\t",
            "!absent8",
            "!10s",
        ],
        ..CASE
    },
    Case {
        name: "shared_memory_does_without_a_directory_that_cannot_serve",
        script: "long=$(printf %080d 0); mkdir $long; touch file
            for place in absent file $long; do
                UCX_POSIX_DIR=$place rucx info -e -P intra > said 2>&1; cat said
                test $(grep -c 'WARN  UCX_POSIX_DIR is not used' said) = 1; grep -q 'lane.0.*posix' said
            done",
        says: &["/absent: No such file", "/file: Not a directory"],
        ..CASE
    },
    Case {
        name: "the_log_has_the_name_that_ucx_gives_it",
        script: "USER=ada UCX_TSL=1 UCX_LOG_FILE=file:log.%u.%i.%c.%t rucx info -p >/dev/null
            ls | grep -Ex \"log.ada.$(id -u).[0-9]{2,}.[0-9]{4}(-[0-9]{2}){5}\"",
        says: &["!WARN"],
        ..CASE
    },
    Case {
        name: "a_slip_is_warned_of_once_unless_that_is_off",
        script: "UCX_TSL=1 rucx info -p -e -P intra 2>&1 | grep -c 'WARN.*did you mean UCX_TLS'
            UCX_TSL=1 UCX_LOG_FILE=log.%e rucx info -p; cat log.rucx
            UCX_LGO=1 UCX_WARN_UNUSED_ENV_VARS=n rucx info -p",
        says: &["^1$", "WARN  UCX_TSL is not a setting", "!UCX_LGO"],
        ..CASE
    },
    Case {
        name: "an_endpoint_shows_its_protocols_and_the_losers",
        script: "export UCX_RNDV_THRESH=intra:4k,inter:100k UCX_TLS=^ib
            rucx info -e -P intra; UCX_RNDV_SCHEME=am UCX_PROTO_INFO=y rucx info -e -P inter
            rucx info -e -P inter --json | tr -d ' \n'",
        says: &[
            "lane[0]:  0:posix/memory am",
            " 4K..inf: rendezvous",
            "not used: tcp/lo: posix/memory ranks higher",
            "not used: rc_verbs: not in UCX_TLS",
            " 100K..inf: rendezvous pipelined copy",
            "from   102400 bytes: rendezvous",
            "^{\"endpoint\":{\"gpu_protocols\":[],\"lanes\":[{\"device\":\"lo\",\"role\":\"am\"*\"from\":102400",
        ],
        ..CASE
    },
    Case {
        name: "intra_is_for_this_host_whatever_carries_the_data",
        script: "UCX_RNDV_THRESH=intra:4k,inter:100k UCX_TLS=tcp rucx info -e -P intra",
        says: &["lane[0]:*tcp/lo", " 4K..*: rendezvous"],
        ..CASE
    },
    Case {
        name: "a_lane_that_no_protocol_uses_is_not_listed",
        script: "export UCX_TLS=sm UCX_PROTO_INFO=y
            UCX_RNDV_SCHEME=get_zcopy rucx info -e -P intra > read; need grep 'lane.*cma' read
            UCX_RNDV_SCHEME=am rucx info -e -P intra",
        says: &["connected to * over posix/memory (am)$", "not used: cma/memory: large", "!lane[1]"],
        ..CASE
    },
    Case {
        name: "ucx_info_keeps_the_lines_that_scripts_pick",
        isolated: true,
        script: "mock roce port=down,device=1
            UCX_TLS=tcp ucx_info -d | awk '/Transport:/ { t = $3 } /Device:/ { printf \"%s/%s \", t, $3 }'
            echo; ucx_info -vbs -d -t RC_VERBS; ucx_info -pw -u t -n 4; ucx_info -d -t tpc",
        status: 2,
        says: &[
            "^self/memory posix/memory cma/memory tcp/lo rc_verbs/mock0:1 ud_verbs/mock0:1 $",
            "^# Library version: 1.",
            "^#define ENABLE_MT *1$",
            "^# CPU model: ",
            "^# Memory domain: mock0$",
            "^# Cannot use rc_verbs/mock1:1: port mock1:1 is DOWN",
            "^#      resource 3  :  md 3  dev 3  flags -- tcp/lo$",
            "^# *address: * bytes$",
            "^ucx_info: -t tpc is not a transport; did you mean tcp?",
        ],
    },
    Case {
        name: "completions_and_man_pages_cover_the_commands",
        script: "for shell in bash zsh fish; do rucx completions $shell | grep -q ranks; done
            rucx man pages; ls pages; grep -h listen pages/rucx-doctor.1",
        says: &["^rucx.1$", "^rucx-info.1$", "^rucx-perftest.1$", "\\-\\-listen"],
        ..CASE
    },
];

/// `RUCX_WRITE_DOCS=y` brings the page up to date.
pub fn the_settings_page_is_current() -> Result<(), Failed> {
    const MARK: &str = "<!-- From ucs/src/settings/table.rs, by `make docs`. -->\n";
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
    let page = fs::read_to_string(path)?;
    let mut wanted = page.split_once(MARK).ok_or("the page has lost its mark")?.0.to_owned() + MARK;
    wanted += "\n| Setting | Default | Meaning | Values |\n|---|---|---|---|\n";
    for setting in Settings::TABLE {
        let default = if setting.default.is_empty() {
            "empty".into()
        } else {
            format!("`{}`", setting.default)
        };
        wanted += &format!(
            "| `UCX_{}` | {default} | {} | {} |\n",
            setting.name,
            setting.help,
            setting.syntax()
        );
    }
    match page == wanted {
        true => Ok(()),
        false if env::var_os("RUCX_WRITE_DOCS").is_some() => Ok(fs::write(path, wanted)?),
        false => Err("docs/settings.md is out of date: run `make docs`".into()),
    }
}
